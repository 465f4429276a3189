import pytest
from helpers import train

DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "one bit": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "newer": lambda data: data.replace(rb"format\": 4", rb"format\": 9"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(damage, tmp_path, cli):
    train("run", stop_at=60)
    for name, command in (("checkpoint.safetensors", "resume"), ("policy.safetensors", "eval")):
        file = tmp_path / "run" / name
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
        result = cli(command, "run")
        assert result.code == 2 and name in result.err
        assert ("Upgrade" in result.err) == (damage == "newer")


@pytest.mark.parametrize("name", ["config.yaml", "summary.json", "checkpoint.safetensors"])
def test_other_lost_or_newer_files_are_named(name, tmp_path, cli):
    train("run", stop_at=60)
    file = tmp_path / "run" / name
    if name.endswith("safetensors"):
        file.unlink()
    else:
        file.write_text(
            file.read_text().replace("format 1", "format 2").replace('t": 2,', 't": 3,')
        )
    result = cli("resume", "run")
    assert result.code == 2 and name in result.err
