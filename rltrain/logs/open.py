"""Opens the log that `data.path` names, with the reader that suits its format."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from rltrain.config.schema import Data
from rltrain.logs.base import NEW_EPISODE, LogReader
from rltrain.policy.observations import Observations
from rltrain.support import search
from rltrain.support.errors import BadInput, missing_extra

TEXT = (".csv", ".tsv", ".txt", ".dat", ".lvm", ".log")
COMPRESSED = (".gz", ".bz2", ".zst")
PARQUET = (".parquet", ".pq")
HDF5 = (".h5", ".hdf5", ".hdf")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# The `data` extra installs these libraries.
LIBRARIES = ("charset_normalizer", "h5py", "minari", "pyarrow", "python_calamine", "simpleeval")
# The libraries raise these errors on a damaged file, or on one of another format.
DAMAGE = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AssertionError,
    NotImplementedError,
    csv.Error,
)
# Each format that is not read has a description, and a way to save it as a table.
MDF = ("an MDF file", "with asammdf: MDF(FILE).export('csv', 'log', single_time_base=True)")
UNREAD = {
    ".mat": ("a MATLAB file", "in MATLAB, from a table T: writetable(T, 'log.csv')"),
    ".mf4": MDF,
    ".mdf": MDF,
    ".tdms": ("a TDMS file", "with npTDMS: TdmsFile.read(FILE).as_dataframe().to_csv('log.csv')"),
}


def open_log(settings: Data, expected: Observations | None = None) -> LogReader:
    """`expected` is the environment's layout, which decides the order of a Dict's parts."""
    need_libraries("data.path")
    from rltrain.logs import columns, datasets, files, table, text

    path = search.located(str(settings.path))
    suffix = path.suffix.lower() if path.is_file() else ""
    if suffix in UNREAD:
        kind, conversion = UNREAD[suffix]
        raise BadInput(
            f"data.path: {path} is {kind}, which rltrain does not read. Save it as CSV or Parquet, "
            f"with a column for each signal, for example {conversion}"
        )
    wanted = columns.expected_names(settings)
    with reading(path):
        if suffix in PARQUET:
            return table.Table(files.ParquetFile(path), settings)
        if suffix in WORKBOOKS:
            return table.Table(files.open_workbook(path, wanted), settings)
        if suffix in TEXT or (suffix in COMPRESSED and Path(path.stem).suffix.lower() in TEXT):
            file = text.TextFile(path, text.read_text(path, settings.encoding), wanted)
            return table.Table(file, settings)
        folder = datasets.minari_folder(path)
        if folder or suffix in HDF5:
            keys = columns.table_keys(settings)
            if keys:
                raise BadInput(f"{path} is not a table, so remove {' and '.join(keys)}.")
            return datasets.MinariSet(folder, expected) if folder else datasets.FlatArrays(path)
    if path.exists():
        raise BadInput(
            f"data.path: {path} is not a Minari data set, and its name does not end in "
            f"{', '.join(TEXT + PARQUET + WORKBOOKS + HDF5)}. Save the log in one of those formats."
        )
    raise BadInput(
        f"data.path: there is no file or local Minari data set {path}. Check the path, which is "
        "relative to the current folder. rltrain downloads nothing."
    )


def need_libraries(what: str) -> None:
    """Refuses the setting or command `what` if the `data` extra is not installed."""
    if not all(map(find_spec, LIBRARIES)):
        raise missing_extra(what, "data")


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turns a library's error into a message about the file. No user's code may run inside."""
    try:
        yield
    except DAMAGE as error:
        raise BadInput(
            f"Cannot read {path} ({type(error).__name__}: {error}). Check that the file is "
            "complete, and in the format that its name says."
        ) from None


def longest_episode(settings: Data, most: int) -> int:
    """Returns the steps in the longest of the log's first few episodes, but at most `most`."""
    begins = np.zeros(0, int)
    with reading(str(settings.path)):
        for block in open_log(settings).blocks():
            begins = np.append(begins, block.begins[block.acted])
            if len(begins) > 3 * most:
                break
    edges = np.append(np.flatnonzero(begins == NEW_EPISODE), len(begins))
    return min(int(np.diff(edges).max(initial=1)), most)
