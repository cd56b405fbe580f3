#!/bin/sh
# Builds launch.cpp into $1. nvcc only supplies CUDA's paths, and Python only finds the apache-tvm-ffi wheel.
# The program shares the artifact's CUDA runtime, so libcudart.so.13 must be on the library path when it runs.
set -eu
ffi=$("${PYTHON:-python3}" -c 'import importlib.util as u; print(u.find_spec("tvm_ffi").submodule_search_locations[0])')
nvcc -std=c++17 -O2 "$(dirname "$0")/launch.cpp" -o "${1:-launch}" -cudart none -l:libcudart.so.13 \
    -I"$ffi/include" -L"$ffi/lib" -ltvm_ffi -Xlinker -rpath -Xlinker "$ffi/lib"
