#!/usr/bin/env bash
# check.sh CMAKE BUILD: installs a build, then builds and runs a program against it in every documented way.
set -euo pipefail
cmake=$1 here=$(cd "$(dirname "$0")" && pwd) work=$(mktemp -d)
recorded=$here/../python/data/public_api.txt
trap 'rm -rf "$work"' EXIT
"$cmake" --install "$2" --prefix "$work/prefix"
cd "$work"
libraries=$(dirname "$(find "$work/prefix" -name libthinmat.a)")

"$cmake" -S "$here" -B build -DCMAKE_PREFIX_PATH="$work/prefix"
"$cmake" --build build
build/shared
build/static
prefix/bin/thinmat-bench --version
[[ $(readelf -d build/shared) == *libthinmat.so.0* && $(readelf -d build/static) != *libthinmat* ]]

# The header is also C++, and the libraries define no name but their own.
c++ -Wall -Wextra -Werror -fsyntax-only -x c++ prefix/include/thinmat.h
names=$(nm -g --defined-only "$libraries/libthinmat.a" && nm -D --defined-only "$libraries/libthinmat.so")
if grep -E '^[0-9a-f]+ ' <<<"$names" | grep -v ' thin_'; then exit 1; fi

exported=$(nm -D --defined-only "$libraries/libthinmat.so" | grep -o 'thin_.*' | sort)
diff <(echo "$exported") <(grep -oP '^c (?!thin_tensor |void \(\*)[^:(]*\Kthin_\w+(?=\()' "$recorded" | sort)

if ! command -v pkg-config >/dev/null && [ -z "${CI:-}" ]; then
  echo "pkg-config is not installed, so its file was not checked"
  exit 0
fi
export PKG_CONFIG_PATH=$libraries/pkgconfig
cc "$here/../../examples/linear.c" $(pkg-config --cflags --libs thinmat) -lm -o shared
LD_LIBRARY_PATH=$libraries ./shared
rm "$libraries"/libthinmat.so*
cc "$here/../../examples/linear.c" $(pkg-config --static --cflags --libs thinmat) -o static
./static
