"""Picks the reader for `data.path`."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from rltrain.config.schema import Data
from rltrain.logs.base import NEW_EPISODE, Log
from rltrain.policy.observations import Observations
from rltrain.support.errors import BadInput, missing_extra
from rltrain.support.files import user_path

HDF5, PARQUET = (".h5", ".hdf5", ".hdf"), (".parquet", ".pq")
TEXT, COMPRESSED = (".csv", ".tsv", ".txt", ".dat", ".lvm", ".log"), (".gz", ".bz2", ".zst")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
LIBRARIES = ("charset_normalizer", "h5py", "minari", "pyarrow", "python_calamine", "simpleeval")
DAMAGE = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AssertionError,
    NotImplementedError,
    csv.Error,
)
MDF = "an MDF file", "with asammdf: MDF(FILE).export('csv', 'log', single_time_base=True)"
# What a file of a format that is not read is, and how to get a table of it.
UNREAD = {
    ".mat": ("a MATLAB file", "in MATLAB, from a table T: writetable(T, 'log.csv')"),
    ".mf4": MDF,
    ".mdf": MDF,
    ".tdms": ("a TDMS file", "with npTDMS: TdmsFile.read(FILE).as_dataframe().to_csv('log.csv')"),
}


def need_libraries(what: str) -> None:
    if not all(map(find_spec, LIBRARIES)):
        raise missing_extra(what, "data")


def open_log(settings: Data, expected: Observations | None = None) -> Log:
    """`expected` is the environment's layout, which decides the order of a Dict's parts."""
    need_libraries("data.path")
    from rltrain.logs import columns, files, hdf5, minari, table, text

    path, wanted = user_path(str(settings.path)), columns.expected_names(settings)
    suffix = path.suffix.lower() if path.is_file() else ""
    if suffix in UNREAD:
        raise BadInput(
            "data.path: {} is {}, which rltrain does not read. Save it as CSV or Parquet, with a "
            "column for each signal, for example {}".format(path, *UNREAD[suffix])
        )
    with reading(path):
        if suffix in PARQUET:
            return table.Table(files.ParquetFile(path), settings)
        if suffix in WORKBOOKS:
            return table.Table(files.open_workbook(path, wanted), settings)
        if suffix in TEXT or (suffix in COMPRESSED and Path(path.stem).suffix.lower() in TEXT):
            file = text.TextFile(path, text.read_text(path, settings.encoding), wanted)
            return table.Table(file, settings)
        folder = minari.folder_of(path)
        if (folder or suffix in HDF5) and (keys := columns.table_keys(settings)):
            raise BadInput(f"{path} is not a table, so remove {' and '.join(keys)}.")
        if folder:
            return minari.MinariSet(folder, expected)
        if suffix in HDF5:
            return hdf5.FlatArrays(path)
    if path.exists():
        raise BadInput(
            f"data.path: {path} is no Minari data set, and its name does not end in "
            f"{', '.join(TEXT + PARQUET + WORKBOOKS + HDF5)}. Save it as one of those."
        )
    raise BadInput(
        f"data.path: there is no file or local Minari data set {path}. Check the path, which "
        "counts from the current folder. rltrain downloads nothing."
    )


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """None of the user's code runs here, so these errors come of a damaged or foreign file."""
    try:
        yield
    except DAMAGE as error:
        raise BadInput(
            f"Cannot read {path} ({type(error).__name__}: {error}). Check that it is whole, and of "
            "the format that its name says."
        ) from None


def longest_episode(settings: Data, most: int) -> int:
    """Among the first few, and up to `most`."""
    begins = np.zeros(0, int)
    with reading(str(settings.path)):
        for block in open_log(settings).blocks():
            if len(begins := np.append(begins, block.begins[block.acted])) > 3 * most:
                break
    edges = np.append(np.flatnonzero(begins == NEW_EPISODE), len(begins))
    return min(int(np.diff(edges).max(initial=1)), most)
