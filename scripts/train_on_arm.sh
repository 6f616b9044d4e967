#!/usr/bin/env bash
# Builds the C++ example for Arm with Arm's torch, trains it under qemu, and compares its weights with
# those of the same run on this machine. The arguments are this machine's trainer and the data.
set -euo pipefail
trainer=$1 data=$2 arm=$PWD/build/arm

for tool in aarch64-linux-gnu-g++ qemu-aarch64; do
  command -v $tool > /dev/null ||
    { echo "$tool is missing. Install g++-aarch64-linux-gnu and qemu-user." && exit 1; }
done

# PyPI's torch for Arm is built with CUDA. Its CPU library loads two of CUDA's, and uses neither.
version=$(python -c 'import torch; print(torch.__version__.split("+")[0])')
packages=$arm/torch-$version
if [[ ! -d $packages ]]; then
  python -m pip install --quiet --no-deps --no-compile --only-binary :all: --target "$packages" \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_25_aarch64 --platform manylinux2014_aarch64 \
    "torch==$version" nvidia-cuda-runtime nvidia-cuda-cupti
fi

cmake -S . -B "$arm/build" --log-level=NOTICE -G Ninja -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_DISABLE_FIND_PACKAGE_ZLIB=ON -DSAMESTEP_TORCH_ROOT="$packages/torch" \
  -DSAMESTEP_PORTABLE=ON -DSAMESTEP_NCCL=OFF -DSAMESTEP_EXAMPLES=ON
cmake --build "$arm/build" -j "${JOBS:-2}" --target train

runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
flags=(--data "$data" --epochs 2)
here=$("$trainer" "${flags[@]}" --out "$runs/here" | tail -n 1)
there=$(qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "$arm/build/examples/cpp/train" \
  "${flags[@]}" --out "$runs/arm" | tail -n 1)
printf '%-8s%s\n' "$(uname -m)" "$here" aarch64 "$there"
[[ $here == "$there" ]]
