#!/bin/bash
# Runs the GPU tests and the GPU benchmarks, in the active environment and within 8 minutes.
# usage: scripts/gpu_check.sh [tests] [step] [7b] [70b]     Results go to $OUT, or runs/gpu_check.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3} out=${OUT:-runs/gpu_check} limit=${FMS_FSDP_GPU_SECONDS:-470}
(($#)) || set -- tests step 7b 70b

refuse() {
    echo "error: $1" >&2
    exit 2
}
for part; do
    [[ $part =~ ^(tests|step|7b|70b)$ ]] || refuse "Unknown part $part. Choose from tests, step, 7b, 70b."
done
"$python" -c 'import fire, hypothesis, peft, xdist' 2>/dev/null ||
    refuse "Packages are missing. Run: $python -m pip install -r requirements-dev.txt"
"$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
    refuse "PyTorch sees no CUDA device here. scripts/test.sh runs the tests on the CPU."

mkdir -p "$out"
status=0
for part; do
    case $part in
    tests) words=(pytest --quiet --numprocesses=auto --maxprocesses=6 -m "gpu or any_device") ;;
    step) words=(benchmarks.step gpu) ;;
    *) words=(fms_fsdp plan --measure --nodes=16 "--model_variant=llama2_$part") ;;
    esac
    echo "== $part, after $SECONDS s"
    if ((SECONDS >= limit)) ||
        ! FMS_FSDP_TEST_DEVICE=cuda timeout $((limit - SECONDS)) "$python" -m "${words[@]}" |
        tee "$out/$part.txt"; then
        ((SECONDS < limit)) || echo "Out of time. Run it alone, or raise FMS_FSDP_GPU_SECONDS."
        echo "== $part FAILED"
        status=1
    fi
done
exit $status
