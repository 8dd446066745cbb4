import os

import pytest

# A run in virtual time depends on the order of sets. This reaches the processes of `-n`.
os.environ.setdefault("PYTHONHASHSEED", "0")

pytest.register_assert_rewrite("cluster_tools")
