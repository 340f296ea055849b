#!/usr/bin/env bash
# check_package.sh PYTHON: installs the wheel in dist/, and then the last commit by git, outside the checkout.
# PYTHON lends its PyTorch to the new environment.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd) work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
site_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
"$1" -m venv environment
site_of "$1" >"$(site_of environment/bin/python)/borrowed.pth"
PATH=$work/environment/bin:$PATH

check() {
  pip install --quiet --no-deps --ignore-installed "$@"
  [[ $(python -c 'import thinmat; print(thinmat.__file__)') == "$work"/* ]]
  thinmat info
  cc "$checkout/examples/linear.c" $(thinmat info --c-flags) -lm -o linear
  ./linear
  thinmat-bench --device cpu --shape 64x64x3 --time-ms 1
  refusal=$(thinmat-bench --device cuda:999 2>&1) && exit 1
  echo "$refusal"
}

check "$checkout"/dist/*.whl
[[ $refusal != *"no CUDA kernels"* ]]
for library in _backend/_native.abi3.so lib/libthinmat.so; do
  grep -q sm90_two_four_linear_128x256_bf16 "$(site_of python)/thinmat/$library"
done

THINMAT_CUDA=OFF check "git+file://$checkout" -Ccmake.build-type=Debug
[[ $refusal == *"no CUDA kernels"* ]]
python -c 'import thinmat._backend.runtime as runtime, torch; runtime.context_of(torch.device("cuda:0"))' 2>error && exit 1
grep "no CUDA kernels" error
