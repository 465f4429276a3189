"""Builds two_mass_fmu.c into an FMU, and writes the task of examples/two_mass.yaml for it."""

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
    platform = fmpy.platform if version == 2 else fmpy.platform_tuple
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(folder / "drive.fmu", "w") as fmu,
    ):
        source, library = Path(scratch, "drive.c"), Path(scratch, "drive")
        source.write_text(_with_idle_functions((HERE / "two_mass_fmu.c").read_text(), version))
        flags = ["-shared", "-fPIC", "-O2", f"-DFMI={version}"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        fmu.write(library, f"binaries/{platform}/drive{fmpy.sharedLibraryExtension}")
        text = DESCRIPTION.format(version=version, variables="\n".join(rows))
        fmu.writestr("modelDescription.xml", text)
    task = (HERE.parent / "examples/two_mass.yaml").read_text()
    (folder / "drive.yaml").write_text(task.replace("equations:two_mass", "drive.fmu"))
    return folder / "drive.yaml"


def _with_idle_functions(code, version):
    """An FMU must have every function of the standard. Those that it does not need do nothing."""
    header = Path(fmpy.__file__).with_name("c-code") / f"fmi{version}Functions.h"
    names = set(re.findall(r"#define (\w+) +fmi\dFullName", header.read_text()))
    idle = sorted(name for name in names if f"{name}(" not in code)
    return code + "".join(f"int {name}(void) {{ return OK; }}\n" for name in idle)
