#!/bin/sh
# Runs each command of an installed Tilewright once: sh tests/every_command.sh PATH/TO/tilewright
set -eu
program=$(realpath "$1")
examples=$(realpath "$(dirname "$0")/../examples")
model=$examples/digits/digits.onnx
samples=$examples/digits/samples.npz

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset PYTHONPATH
export TILEWRIGHT_CACHE="$folder/cache"

# expect STATUS ARGUMENTS...
expect() {
    wanted=$1
    shift
    echo "tilewright $*"
    status=0
    "$program" "$@" >log 2>&1 || status=$?
    if [ "$status" != "$wanted" ] || grep -q Traceback log; then
        cat log
        echo "The status is $status. It should be $wanted, with no traceback."
        exit 1
    fi
}

cat >product.yaml <<'END'
version: 1
workload:
  dimensions: {m: 16, n: 12, k: 10}
  statements: ["C[m, n] += A[m, k] * B[k, n]"]
END
echo 'void twice(int n, float *a) { for (int i = 0; i < n; i++) a[i] *= 2; }' >nest.c
cat >nest.py <<'END'
def smooth(a):
    for t in range(4):
        for i in range(1, a.shape[0] - 1):
            a[i] = (a[i - 1] + a[i + 1]) / 2
END

expect 0 --help
expect 0 compile --help
expect 2 compile --no-such-option
expect 2 compile missing.onnx -o out
expect 0 docs models#opsets
expect 0 targets cortex-m4
expect 0 check "$model"
expect 0 run "$model" --input "$samples" --output results.npz
expect 0 validate "$model" --input "$samples"
expect 0 bench "$model"
expect 0 quantize "$model" --calibration "$samples" --integer-io -o int8.onnx
expect 0 compile int8.onnx --target cortex-m4 --emit bin -o out
expect 0 validate nest.py:smooth --shape a=16
expect 0 optimize nest.c -o optimized.c
expect 0 dependences nest.py:smooth --shape a=16
expect 0 picture nest.py:smooth --shape a=16 -o nest.svg
expect 0 map product.yaml --target eyeriss --effort 0.1 -o mapping.yaml
expect 0 simulate mapping.yaml --target eyeriss --html simulation.html
expect 0 explore product.yaml --target eyeriss --effort 0.1 --vary global_buffer.size=1KiB,8KiB,64KiB --budget 2 -o sweep
if grep -q 'Error\|status' sweep/results.csv; then
    cat sweep/results.csv
    exit 1
fi
