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

# torch crashes if it finds this machine's CPUs described, so qemu shows it these files instead.
root=$arm/root registers=$arm/root/sys/devices/system/cpu/cpu0/regs/identification
mkdir -p "$root/proc" "$registers"
ln -sfn /usr/aarch64-linux-gnu/lib "$root/lib"
echo 0x00000000414fd0c1 > "$registers/midr_el1"
for ((cpu = 0; cpu < $(nproc --all); cpu++)); do
  printf '%s\t: %s\n' processor $cpu Features "fp asimd" "CPU implementer" 0x41 "CPU architecture" 8 \
    "CPU variant" 0x4 "CPU part" 0xd0c "CPU revision" 1
  echo
done > "$root/proc/cpuinfo"

runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
flags=(--data "$data" --epochs 2)
here=$("$trainer" "${flags[@]}" --out "$runs/here" | tail -n 1)
there=$(qemu-aarch64 -cpu neoverse-n1 -L "$root" "$arm/build/examples/cpp/train" \
  "${flags[@]}" --out "$runs/arm" | tail -n 1)
printf '%-8s%s\n' "$(uname -m)" "$here" aarch64 "$there"
[[ $here == "$there" ]]
