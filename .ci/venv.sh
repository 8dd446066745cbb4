# Sourced by the CI scripts.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Activate a new virtual environment with these pip requirements.
fresh_venv() {
    local venv
    venv=$(mktemp -d -p "$scratch")
    python3 -m venv "$venv"
    source "$venv/bin/activate"
    pip install --quiet --no-compile "$@"
    # On every core, where pip uses one. Some packages ship files that are not meant to compile.
    python -m compileall -qq -j0 "$venv/lib" dask_ccam || true
}

# The dashboard's browser tests skip without Chromium, and one without nginx.
if [ -n "${CI:-}" ] && ! (command -v chromium && command -v nginx) >/dev/null && [ "$(id -u)" = 0 ]; then
    (apt-get update -qq && apt-get install -y -qq chromium nginx-light) >/dev/null || echo "They could not be installed"
fi
