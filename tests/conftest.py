import pytest

pytest.register_assert_rewrite("cluster_tools")
