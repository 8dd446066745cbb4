"""What is known of libraries' own functions. No name here is ever compared with a user's."""

from __future__ import annotations

import builtins
import sys
import types
from typing import Literal

Verdict = Literal["pure", "restartable", "effects", "shuffle", "unknown"]


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their functions are pure, but for the ones below.
_PACKAGES = names("""
    dask dask_ccam numpy pandas scipy xarray sparse cupy cupyx bottleneck flox numbagg opt_einsum
    toolz cytoolz builtins operator _operator functools _functools itertools math cmath heapq _heapq json copy
""")
# Their objects are data, or places to read it from.
_DATA_PACKAGES = (
    _PACKAGES
    | sys.stdlib_module_names
    | names("distributed zarr numcodecs h5py h5netcdf netCDF4 fsspec pyarrow partd cftime dateutil pytz")
)
# Whatever these keep in their modules and classes is their own affair, such as caches and registries.
_SELF_CONTAINED = _DATA_PACKAGES | names("""
    numba llvmlite sklearn joblib threadpoolctl statsmodels skimage PIL shapely matplotlib tornado tlz
    xgboost lightgbm torch polars tqdm requests urllib3 aiohttp httpx httpcore certifi boto3 botocore
""")
# Objects of the standard library through which a task reaches code, or something that outlives it.
_NO_DATA = names("""
    _io io queue _queue socket _socket ssl sqlite3 subprocess multiprocessing concurrent itertools mmap
    tempfile gzip bz2 lzma zipfile tarfile csv _csv http smtplib ftplib shelve dbm
""")
_CODE = names("""
    function method builtin_function_or_method generator map filter zip enumerate type module
    partial Compose curry methodcaller vectorize _MapChunk
""")
_BUILT_IN = {*vars(builtins), *(kind.__name__ for kind in vars(types).values() if isinstance(kind, type))}

# They write a whole chunk or part file under a fixed name, so a second attempt replaces the first.
_CHUNK_WRITERS = names("""
    load_store_chunk _finalize_store ToParquetFunctionWrapper write_partition
    _write_csv write_json_partition _to_textfiles_chunk _write_avro_part
""")
# The other functions, methods and classes of those packages that write, or change an argument.
WRITERS = names("""
    save savez savez_compressed savetxt tofile dump memmap open_memmap write_array flush copyto putmask
    savemat save_npz mmwrite hb_write netcdf_file write
    to_csv to_json to_parquet to_orc to_hdf to_sql to_pickle to_feather to_excel to_stata to_xml to_html
    to_latex to_markdown to_clipboard to_iceberg to_gbq ExcelWriter HDFStore
    to_zarr to_netcdf save_mfdataset dump_to_store
    store to_hdf5 to_npy_stack to_tiledb to_textfiles to_avro
    _pd_to_hdf _to_sql_chunk write_metadata initialize_write maybe_buffered_partd
    setattr delattr heappush heappop heapify heapreplace heappushpop
    iadd isub imul imatmul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift iconcat
""")
# Elsewhere their last names belong to pure functions.
_QUALIFIED_WRITERS = {
    ("_operator", "setitem"),
    ("_operator", "delitem"),
    ("dask.bag.core", "partition"),
    ("dask.dataframe.dask_expr._shuffle", "DiskShuffle._shuffle_group"),
    ("partd.file", "File"),
}
# They run code, queries or graphs that they are given as data.
_OPAQUE = names("""
    compute persist compute_as_if_collection read_sql read_sql_query _read_sql_chunk
    open print input exec next anext breakpoint __import__
""")
_SHUFFLE_TRANSFERS = names("_shuffle_transfer assign_index_merge_transfer")
# They pass a call on, and hold or are given the user's function.
_WRAPPERS = {
    ("joblib._dask", "Batch"),
    ("joblib._utils", "_TracebackCapturingWrapper"),
    ("joblib.parallel", "BatchedCalls"),
}
# Of the methods of built-in types, only these cannot change their object.
_IMMUTABLE = names("str bytes int float complex bool tuple frozenset range slice")
_READERS = names(
    "get keys values items copy count index fromkeys union intersection __getitem__ __contains__"
)
_MUTATORS = names("insert update pop put fill sort resize setflags setfield partition")


def holds_data(module: str, name: str) -> bool:
    """Whether a library's pure function stays pure when it is given an instance of this class."""
    if name in _CODE:
        return False
    if module in ("builtins", ""):
        return name in _BUILT_IN  # classes made by `exec` call this module theirs too
    package = module.partition(".")[0]
    return package in _DATA_PACKAGES and package not in _NO_DATA


def is_self_contained(module: str) -> bool:
    return module.partition(".")[0] in _SELF_CONTAINED


def judge(module: str, qualname: str) -> Verdict:
    """The verdict on a function or class by where it was defined, leaving aside what it wraps."""
    if (module, qualname) in _QUALIFIED_WRITERS:
        return "effects"
    if (module, qualname) in _WRAPPERS:
        return "pure"
    if module.startswith("distributed.shuffle."):
        return "shuffle"
    owner, _, name = qualname.rpartition(".")
    # NumPy's own generators draw anew every time, where Dask's are seeded as the graph is built.
    if module.partition(".")[0] not in _PACKAGES or (module.startswith("numpy.random") and owner):
        return "unknown"
    if name in _SHUFFLE_TRANSFERS:
        return "shuffle"
    if module == "builtins" and not _is_safe_builtin(owner, name):
        return "unknown"
    if module.startswith("dask_ccam"):
        return "pure"
    if name in _CHUNK_WRITERS:
        return "restartable"
    return "effects" if name in WRITERS else "unknown" if name in _OPAQUE else "pure"


def _is_safe_builtin(owner: str, name: str) -> bool:
    # Classes made by `exec` or in Rust also call this module theirs.
    if not hasattr(builtins, owner or name):
        return False
    return (owner in _IMMUTABLE or name in _READERS) if owner else name != "eval"


def is_chunk_method(name: str) -> bool:
    """Whether arrays or dataframes have a method of this name that only computes."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    classes = [numpy.ndarray] if numpy else []
    if pandas:
        classes += [pandas.DataFrame, pandas.Series, pandas.DatetimeIndex, pandas.api.typing.SeriesGroupBy]
    return name not in _MUTATORS and any(hasattr(cls, name) for cls in classes)
