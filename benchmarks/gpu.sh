#!/usr/bin/env bash
# Everything that needs a GPU, with whatever is installed: the tests, the kernels under
# compute-sanitizer, and the benchmarks.
#
#   benchmarks/gpu.sh [FOLDER for tables and logs] [arguments for benchmarks.inference]
set -uo pipefail
cd "$(dirname "$0")/.."
out=${1:-docs/performance}
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONUNBUFFERED=1
failed=0

# Baseline C takes minutes to compile; doing so side by side fills the cache for the timed run.
for only in yolov7-tiny:{1,8,32} yolov7:{1,32} ${TRAINED:+"$TRAINED:1"}; do
    OMP_NUM_THREADS=2 python -m benchmarks.inference "$@" --only "$only" --seconds 0 \
        --out "$scratch/$only" >"$scratch/$only.log" 2>&1 &
done
for tool in memcheck racecheck; do
    OMP_NUM_THREADS=1 compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
        python -m pytest -m gpu -q -p no:cacheprovider tests/gpu/test_kernels.py \
        -k "not full_size or eval" >"$scratch/$tool.log" 2>&1 || echo FAILED >>"$scratch/$tool.log" &
done
OMP_NUM_THREADS=2 python -m pytest -m gpu -q -rs --tb=short -k "not memory_is_flat" tests/gpu tests/train || failed=1
wait
for tool in memcheck racecheck; do
    echo "compute-sanitizer $tool:" && tail -n 4 "$scratch/$tool.log"
    grep -q FAILED "$scratch/$tool.log" && failed=1
done

# These need the GPU to themselves.
python -m pytest -m gpu -q --tb=short -k memory_is_flat tests/gpu || failed=1
python -m benchmarks.overheads || failed=1
python -m benchmarks.inference "$@" --seconds 0.6 --out "$out" || failed=1
exit $failed
