#!/usr/bin/env bash
# Everything that needs a GPU, with whatever is installed: the tests, the kernels under
# compute-sanitizer, and the benchmarks. Arguments go to benchmarks.inference.
set -uo pipefail
cd "$(dirname "$0")/.."
failed=0

python -m pytest -m gpu -q -rs || failed=1
for tool in memcheck racecheck; do
    compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
        python -m pytest -m gpu -q tests/gpu/test_kernels.py tests/gpu/test_schedule.py \
        -k "not full_size or eval" || failed=1
done
python -m benchmarks.overheads || failed=1
python -m benchmarks.loss --device cuda || failed=1
python -m benchmarks.inference "$@" || failed=1
exit $failed
