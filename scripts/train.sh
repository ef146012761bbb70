#!/usr/bin/env bash
# Sets everything up, then trains on every GPU, or else on 4 CPU ranks. Arguments go to examples/train.py.
set -euo pipefail
. "$(dirname "$0")/environment.sh" examples

tp='' cp='' previous=''
for argument in "$@"; do
    case $argument in
    -h | --help) exec python "$root/examples/train.py" --help ;;
    --tp=*) tp=${argument#*=} ;;
    --cp=*) cp=${argument#*=} ;;
    esac
    case $previous in
    --tp) tp=$argument ;;
    --cp) cp=$argument ;;
    esac
    previous=$argument
done

gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
if [[ -z $tp$cp ]]; then
    ranks=$((gpus ? gpus : 4))
    set -- --tp $((ranks % 2 ? 1 : 2)) --cp $((ranks % 4 ? 1 : 2)) "$@"
elif [[ ${tp:-1},${cp:-1} =~ ^[1-9][0-9]*,[1-9][0-9]*$ ]]; then
    replica=$((${tp:-1} * ${cp:-1}))
    ranks=$((gpus > replica ? gpus / replica * replica : replica))
else
    ranks=1 # train.py says what is wrong
fi

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
if ((ranks == 1)); then exec python "$root/examples/train.py" "$@"; fi
# Without the --, torchrun can take --log for an abbreviation of its own options.
exec python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" \
    -- "$root/examples/train.py" "$@"
