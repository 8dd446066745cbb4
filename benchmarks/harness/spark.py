"""Spark on loopback, with eager speculation and each executor in a process and on an address of its own."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

import psutil

from benchmarks.harness.paced import HOST

if TYPE_CHECKING:
    from pyspark import SparkContext

EXECUTOR_MIB = 1024
EXECUTOR = "org.apache.spark.executor.CoarseGrainedExecutorBackend"
SETTINGS = {
    "spark.speculation": "true",
    "spark.speculation.interval": "50ms",
    "spark.speculation.quantile": "0.5",
    "spark.speculation.multiplier": "1.5",
    "spark.speculation.efficiency.enabled": "false",  # it judges by records read, and a task here has one
    "spark.locality.wait": "500ms",
    "spark.executor.memory": f"{EXECUTOR_MIB}m",
    "spark.executor.extraJavaOptions": "-XX:+UseSerialGC",
    "spark.deploy.maxExecutorRetries": "-1",
    "spark.driver.host": HOST,
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "OFF",
}
# Spark puts a second copy only on another host, and its local cluster gives every executor the same one.
JAVA = """#!/bin/bash
arguments=("$@")
for i in "${{!arguments[@]}}"; do
    case ${{arguments[i]}} in
        --executor-id) id=${{arguments[i + 1]}} ;;
        --hostname) arguments[i + 1]=127.0.1.$((id % 250 + 1)) ;;
    esac
done
exec "{java}" "${{arguments[@]}}"
"""


def start(stack: contextlib.ExitStack, workers: int, threads: int, more: Mapping[str, str]) -> SparkContext:
    import pyspark

    scratch = stack.enter_context(tempfile.TemporaryDirectory())
    # Executors keep their files in SPARK_HOME/work, which is not to be inside the installed package.
    for name in "bin", "jars", "python":
        os.symlink(os.path.join(pyspark.__path__[0], name), os.path.join(scratch, name))
    (java := Path(scratch, "jdk", "bin", "java")).parent.mkdir(parents=True)
    java.write_text(JAVA.format(java=shutil.which("java")))
    java.chmod(0o700)
    environment = {
        "JAVA_HOME": str(java.parents[1]),
        "SPARK_HOME": scratch,
        "SPARK_LOCAL_IP": HOST,
        "SPARK_LOCAL_HOSTNAME": HOST,
        "SPARK_LOCAL_DIRS": scratch,
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    stack.enter_context(mock.patch.dict(os.environ, environment))
    settings = pyspark.SparkConf().setAll(list((SETTINGS | dict(more)).items()))
    # The master runs inside the driver, and starts a new executor for each that dies.
    master = f"local-cluster[{workers},{threads},{EXECUTOR_MIB}]"
    return stack.enter_context(pyspark.SparkContext(master, "benchmark", conf=settings))


def driver(context: SparkContext) -> int:
    """The pid of the executors' parent."""
    return context._gateway.proc.pid


def running_tasks(context: SparkContext) -> dict[int, int]:
    """By the port of each registered executor, and of the driver."""
    executors = context._jsc.sc().statusTracker().getExecutorInfos()
    return {info.port(): info.numRunningTasks() for info in executors}


def is_executor(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return EXECUTOR in psutil.Process(pid).cmdline()
    return False
