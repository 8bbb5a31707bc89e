# Source this from the repository's root, then call `ensure_venv GROUP`.

# Nothing is compiled at install, so without this every process would compile its imports anew.
unset PYTHONDONTWRITEBYTECODE

# Installs the project and one dependency group of pyproject.toml into .venv, at the versions in requirements.lock.
# Whatever else .venv holds stays there. Set PYTHON to choose the interpreter of a new .venv.
ensure_venv() {
    local group=$1 python wanted
    local stamp=.venv/.installed-$group

    if [ ! -x .venv/bin/python ]; then
        python=$(find_python) || return
        echo "Creating .venv with $python" >&2
        "$python" -m venv .venv || return
        rm -f .venv/.installed-*
    fi

    # The location counts too: an editable install points at it.
    wanted=$({ pwd -P; cat requirements.lock pyproject.toml; } | cksum)
    # The test group includes the others.
    if grep -qsxF "$wanted" "$stamp" .venv/.installed-test; then
        return
    fi

    echo "Installing the gateway and its $group dependencies into .venv" >&2
    .venv/bin/python -c 'import pip' 2>/dev/null || .venv/bin/python -m ensurepip >&2 || return
    venv_install 'pip>=25.1' || return # the first with --group
    venv_install --constraint requirements.lock --group "$group" --editable . || return
    echo "$wanted" >"$stamp"
}

# Quiet twice: errors only.
venv_install() {
    .venv/bin/python -m pip install --quiet --quiet --disable-pip-version-check --no-compile "$@" >&2
}

find_python() {
    local candidate candidates=(python3 python3.14 python3.13 python3.12 python3.11 python)
    if [ -n "${PYTHON:-}" ]; then
        candidates=("$PYTHON")
    fi
    for candidate in "${candidates[@]}"; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "Python 3.11 or later is needed (tried: ${candidates[*]}). Install it, or set PYTHON to its path." >&2
    return 1
}
