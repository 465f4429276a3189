"""Builds two_mass_fmu.c into an FMU, and writes the task of examples/two_mass.yaml for it."""

import functools
import re
import subprocess
import tempfile
import zipfile
from pathlib import Path

import fmpy

HERE = Path(__file__).parent
VARIABLES = {
    **dict.fromkeys(["motor_speed", "twist", "load_speed"], 'causality="output" initial="exact"'),
    **dict.fromkeys(["torque", "load"], 'causality="input"'),
    **dict.fromkeys(
        ["inertia", "crash_at", "fail_at"], 'causality="parameter" variability="fixed"'
    ),
}
VARIABLE = {
    2: '<ScalarVariable name="{}" valueReference="{}" {}><Real start="0"/></ScalarVariable>',
    3: '<Float64 name="{}" valueReference="{}" {} start="0"/>',
}
ARRAY = '<Float64 name="x" valueReference="8" causality="output"><Dimension start="3"/></Float64>'
DESCRIPTION = """<?xml version="1.0" encoding="UTF-8"?>
<fmiModelDescription fmiVersion="{version}.0" modelName="drive" guid="1" instantiationToken="1">
<CoSimulation modelIdentifier="drive"/>
<ModelVariables>{variables}</ModelVariables>
<ModelStructure/>
</fmiModelDescription>"""


def build(folder, version):
    """Returns the task file."""
    rows = [VARIABLE[version].format(n, i, kind) for i, (n, kind) in enumerate(VARIABLES.items())]
    rows += [ARRAY] if version == 3 else []
    text = DESCRIPTION.format(version=version, variables="\n".join(rows))
    pack(folder / "drive.fmu", text, compiled("two_mass_fmu.c", version), version)
    task = (HERE.parent / "examples/two_mass.yaml").read_text()
    (folder / "drive.yaml").write_text(task.replace("equations:two_mass", "drive.fmu"))
    return folder / "drive.yaml"


@functools.cache
def compiled(source, version, *flags):
    """Returns the bytes of the library that is built from a source in this folder."""
    code = _with_idle_functions((HERE / source).read_text(), version)
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "library")
        command = ["cc", "-shared", "-fPIC", "-O2", f"-DFMI={version}", "-xc", *flags, "-"]
        subprocess.run([*command, "-o", library], input=code, text=True, check=True)
        return library.read_bytes()


def pack(file, description, library, version):
    """Writes an FMU whose modelIdentifier is the file's stem."""
    platform = fmpy.platform if version == 2 else fmpy.platform_tuple
    with zipfile.ZipFile(file, "w") as fmu:
        fmu.writestr(f"binaries/{platform}/{file.stem}{fmpy.sharedLibraryExtension}", library)
        fmu.writestr("modelDescription.xml", description)


def _with_idle_functions(code, version):
    """An FMU must have every function of the standard. Those that it does not need do nothing."""
    header = Path(fmpy.__file__).with_name("c-code") / f"fmi{version}Functions.h"
    names = set(re.findall(r"#define (\w+) +fmi\dFullName", header.read_text()))
    idle = sorted(name for name in names if f"{name}(" not in code)
    code += "".join(f"int {name}(void) {{ return OK; }}\n" for name in idle)
    return code + "#ifdef __cplusplus\n}\n#endif\n"  # This ends a C++ source's extern "C".
