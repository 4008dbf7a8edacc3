# Sourced by the other scripts. Each need_* installs what is missing, or stops and says how to.

cache="${XDG_CACHE_HOME:-$HOME/.cache}/stream-calib"

have() { command -v "$1" >/dev/null 2>&1; }

# system_package WHAT DEBIAN_PACKAGE HOMEBREW_FORMULA
system_package() {
    if [ "$(id -u)" != 0 ] || ! have apt-get; then
        echo "$1 is needed. Install it, then run this again:" >&2
        echo "  Debian, Ubuntu:  sudo apt-get install $2" >&2
        echo "  macOS:           brew install $3" >&2
        exit 1
    fi
    echo "Installing $1" >&2
    [ -n "${apt_is_fresh:-}" ] || apt-get update -qq >&2
    apt_is_fresh=1
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$2" >/dev/null
}

java_is_recent() {
    release=$(javac -version 2>&1 | sed -n 's/^javac \([0-9]*\).*/\1/p')
    [ "${release:-0}" -ge 17 ]
}

need_java() {
    java_is_recent || system_package "A JDK (17 or newer)" default-jdk-headless openjdk
    java_is_recent || { echo "Put a JDK of version 17 or newer first on the PATH." >&2; exit 1; }
    have mvn || system_package Maven maven maven
}

need_chromium() {
    for browser in "${CHROMIUM:-}" chromium-headless-shell chromium chromium-browser google-chrome; do
        have "$browser" && return
    done
    system_package "Chromium (or its path in \$CHROMIUM)" chromium-headless-shell chromium
}

need_redis() {
    have valkey-server || have redis-server || system_package "Redis (or Valkey)" redis-server valkey
    have openssl || system_package OpenSSL openssl openssl
}

need_prometheus() {
    have prometheus || system_package Prometheus prometheus prometheus
}

need_uv() {
    PATH="$PATH:$cache/uv/bin"
    uv --version >/dev/null 2>&1 && return
    python3 -c "import ensurepip" 2>/dev/null || system_package "Python's venv" python3-venv uv
    echo "Installing uv in $cache/uv" >&2
    python3 -m venv "$cache/uv"
    "$cache/uv/bin/pip" install --quiet --disable-pip-version-check uv
    PATH="$cache/uv/bin:$PATH"
}

# find_python VERSION|newest prints a value for uv's --python. With micromamba it is conda-forge's
# build, which is optimised, as those of distributions and of the Docker image are, and pyenv's not.
find_python() {
    version=${1#newest}
    if have micromamba; then
        [ -x "$cache/python-$1/bin/python" ] ||
            micromamba create --quiet --yes --prefix "$cache/python-$1" -c conda-forge \
                "python${version:+=$version}" >&2
        echo "$cache/python-$1/bin/python"
    elif [ -n "$version" ]; then
        echo "$version"
    else
        uv python list --quiet --only-installed --output-format json cpython |
            python3 -c 'import json, sys; print(json.load(sys.stdin)[0]["path"])'
    fi
}
