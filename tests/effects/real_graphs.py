"""Collections as users build them, and their tasks as the scheduler receives them."""

import contextlib

import cloudpickle
import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import xarray as xr
from dask._task_spec import convert_legacy_graph
from dask.base import collections_to_expr


def tasks_of(collection, optimize=True):
    expr = collections_to_expr([collection], optimize)
    expr = expr.optimize() if optimize else expr.lower_completely()
    with contextlib.suppress(TypeError):  # a netCDF file's lock can be pickled only under a client
        expr = cloudpickle.loads(cloudpickle.dumps(expr))
    return convert_legacy_graph(dict(expr.__dask_graph__()))


def array():
    return da.ones((4, 4), chunks=2) + 1


def frame():
    rows = pd.DataFrame({"a": np.arange(8) % 3, "b": np.arange(8.0), "s": list("abcdefgh")})
    return dd.from_pandas(rows, npartitions=4)


def bag():
    return db.from_sequence(range(8), npartitions=4)


def dataset():
    return xr.Dataset({"x": (("i", "j"), array())}, {"i": np.arange(4)})


def written(write, path):
    write(path)
    return path


# Each takes a folder.
PURE = {
    "arithmetic": lambda _: (da.sin(array()) ** 2).mean(axis=0).astype("f4").clip(0, 1)[::2],
    "random": lambda _: da.cov(array() * da.random.default_rng(0).random((4, 4), chunks=3)).sum(),
    "legacy random": lambda _: da.random.normal(size=8, chunks=2).std(),
    "from_array": lambda _: da.from_array(np.eye(4), chunks=2).T.reshape(16)[[1, 5]].cumsum(0),
    "linalg": lambda _: da.linalg.svd(array().rechunk((2, 4)))[1] + da.linalg.solve(array(), array()[0]),
    "products": lambda _: da.einsum("ij,jk", array() @ array(), da.tensordot(array(), array(), 1)),
    "fft": lambda _: da.fft.fft(array().rechunk((2, 4))).argmax(),
    "overlap": lambda _: da.gradient(da.pad(array(), 2), axis=0).map_overlap(np.negative, 1),
    "statistics": lambda _: da.histogram(da.unique(array()), 3, (0, 1))[0].topk(2),
    "masked": lambda _: da.ma.filled(da.ma.masked_less(array(), 1)).var(),
    "from_zarr": lambda d: da.from_zarr(written(array().to_zarr, d / "a.zarr")) * 2,
    "from_npy_stack": lambda d: da.from_npy_stack(written(lambda p: da.to_npy_stack(p, array()), d / "n")),
    "delayed": lambda _: (dask.delayed(sum)([dask.delayed(np.ones)(2), 1]) + 1)[0].real,
    "bag": lambda _: bag().map(str).filter(bool).map(len).frequencies().topk(2),
    "bag sums": lambda _: bag().distinct().mean(),
    "read_text": lambda d: db.read_text(written(lambda p: p.write_text("a\nb\n"), d / "t"), 2).count(),
    "frame": lambda _: frame().assign(c=lambda f: f.a + f.b).query("c > 1").s.str.upper().max(),
    "groupby": lambda _: frame().groupby("a").b.agg(["mean", "sum", "std"]),
    "rolling": lambda _: frame().b.rolling(2).mean().cumsum().fillna(0).describe(),
    "merge": lambda _: frame().merge(frame().rename(columns={"b": "c"}), on="a", shuffle_method="tasks"),
    "read_csv": lambda d: dd.read_csv(written(frame().compute().to_csv, d / "a.csv")).b.sum(),
    "read_parquet": lambda d: dd.read_parquet(written(frame().to_parquet, d / "p")).b.sum(),
    "to_dask_array": lambda _: frame()[["a", "b"]].to_dask_array().sum(),
    "xarray": lambda _: np.sqrt(dataset().x.where(dataset().x > 0)).rolling(i=2).mean().std("j"),
    "apply_ufunc": lambda _: xr.apply_ufunc(np.exp, dataset().x, dask="parallelized"),
    "open_zarr": lambda d: xr.open_zarr(written(dataset().to_zarr, d / "x.zarr")).x.sum(),
    "open_dataset": lambda d: xr.open_dataset(
        written(lambda p: dataset().compute().to_netcdf(p, engine="scipy"), d / "x.nc"), chunks=2
    ).x.sum(),
}

# Each writes at least four pieces.
WRITES = {
    "store": lambda _: da.store(array(), np.empty((4, 4)), compute=False),
    "store and load": lambda _: da.store(array(), np.empty((4, 4)), compute=False, return_stored=True),
    "to_zarr": lambda d: da.to_zarr(array(), d / "a.zarr", compute=False),
    "xarray to_zarr": lambda d: dataset().to_zarr(d / "b.zarr", compute=False, consolidated=False),
    "to_netcdf": lambda d: dataset().to_netcdf(d / "b.nc", compute=False, engine="scipy"),
    "np.save": lambda _: dask.delayed([dask.delayed(np.save)("f", b) for b in array().to_delayed().flat]),
    "tofile": lambda _: dask.delayed([b.tofile("f") for b in array().to_delayed().flat]),
    "to_csv": lambda d: dask.delayed(frame().to_csv(d / "*.csv", compute=False)),
    "one csv": lambda d: dask.delayed(frame().to_csv(d / "a.csv", single_file=True, compute=False)),
    "to_json": lambda d: dask.delayed(frame().to_json(d / "*.json", compute=False)),
    "to_parquet": lambda d: frame().to_parquet(d / "p", compute=False),
    "to_orc": lambda d: frame().to_orc(d / "o", compute=False),
    "to_hdf": lambda d: dask.delayed(frame().to_hdf(str(d / "*.h5"), "k", compute=False, lock=False)),
    "pandas method": lambda _: frame().map_partitions(pd.DataFrame.to_pickle, "f", meta=object),
    "to_textfiles": lambda d: dask.delayed(bag().map(str).to_textfiles(str(d / "*.txt"), compute=False)),
    "bag on disk": lambda _: bag().groupby(bool, shuffle="disk"),
    "frame on disk": lambda _: frame().shuffle("a", shuffle_method="disk"),
}

SHUFFLES = {
    "rechunk": lambda _: array().rechunk((4, 1), method="p2p") + 1,
    "shuffle": lambda _: frame().shuffle("a", shuffle_method="p2p").b + 1,
    "merge": lambda _: frame().merge(frame(), on="a", shuffle_method="p2p", broadcast=False),
}

# Each takes a function of one argument, which returns it.
CALLS = {
    "map_blocks": lambda f: array().map_blocks(f, meta=np.empty((0, 0))).sum(),
    "map_overlap": lambda f: array().map_overlap(f, 1, meta=np.empty((0, 0))),
    "blockwise": lambda f: da.blockwise(f, "ij", array(), "ij", dtype=float, concatenate=True),
    "enforce_ndim": lambda f: array().map_blocks(f, dtype=float, enforce_ndim=True),
    "apply_along_axis": lambda f: da.apply_along_axis(f, 0, array(), dtype=float, shape=(4,)),
    "gufunc": lambda f: da.apply_gufunc(f, "()->()", array(), output_dtypes=float, vectorize=True),
    "frompyfunc": lambda f: da.frompyfunc(f, 1, 1)(array(), dtype=object),
    "delayed": lambda f: dask.delayed(f)(dask.delayed(abs)(1)),
    "bag map": lambda f: bag().map(f).filter(bool).sum(),
    "bag filter": lambda f: bag().filter(f).count(),
    "bag partitions": lambda f: bag().map_partitions(f),
    "foldby": lambda f: bag().foldby(f, max),
    "map_partitions": lambda f: frame().map_partitions(f, meta=frame()._meta).b + 1,
    "series map": lambda f: frame().b.map(f, meta=("b", float)).sum(),
    "frame apply": lambda f: frame().apply(f, axis=1, meta=frame()._meta),
    "groupby apply": lambda f: frame().groupby("a").b.apply(f, meta=("b", float), shuffle_method="tasks"),
    "from_map": lambda f: dd.from_map(f, [1, 2], meta=frame()._meta),
    "from_delayed": lambda f: dd.from_delayed([dask.delayed(f)(1)], meta=frame()._meta).b,
    "apply_ufunc": lambda f: xr.apply_ufunc(f, dataset().x, dask="parallelized", output_dtypes=[float]),
    "xarray map_blocks": lambda f: xr.map_blocks(f, dataset(), template=dataset()),
}
