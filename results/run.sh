#!/usr/bin/env bash
# Trains and measures the CIFAR-10 models of docs/results.md, and puts their records in results/cifar10.
#     results/run.sh DATA_ROOT [STEP...]
# Finished steps are not repeated. The runs go to runs/results in the current folder.
set -euo pipefail
root=$1 records=$(dirname "$0")/cifar10
shift

small=(-c opl/finetune-cifar10 -c opl/small -c opl/finetune-short)
fast=("${small[@]}" -c opl/fast)

# last RUN FILE: that file of the latest run of that name.
last() { find "runs/results/$1/" -name "$2" | sort | tail -n 1; }

# once RUN COMMAND ARGS...
once() {
    local folder=runs/results/$1
    [ -e "$folder/done" ] && return
    python -m neurobust "${@:2}" --data.root "$root" --trainer.default_root_dir "$folder"
    touch "$folder/done"
}

# measure MODEL KIND IMAGES ARGS...: the record is kept without its gallery, since CIFAR-10 is not ours to hand on.
measure() {
    once "$1-$2" validate --ckpt_path "$(last "$1" last.ckpt)" --robustness.name "$1" --robustness.images "$3" \
        --data.batch_size 100 --trainer.limit_val_batches $((($3 + 99) / 100)) "${@:4}"
    mkdir -p "$records/$1/$2"
    python -c 'import json, sys; json.dump(json.load(sys.stdin) | {"gallery": []}, sys.stdout, indent=1)' \
        < "$(last "$1-$2" report.json)" > "$records/$1/$2/report.json"
}

train() {
    case $1 in
        akorn) once akorn fit "${fast[@]}" --trainer.max_epochs 6 ;;
        akorn-n4) once akorn-n4 fit "${fast[@]}" -c opl/n4 --trainer.max_epochs 6 ;;
        opl)
            once pretraining fit -c opl/pretrain-cifar10 -c opl/small -c opl/fast --trainer.max_epochs 1 \
                --model.projection_dim 512 --model.learning_rate 0.002
            once opl fit "${fast[@]}" --trainer.max_epochs 6 --model.pretrained "$(last pretraining last.ckpt)"
            ;;
        adversarial) once adversarial fit -c baseline/adversarial-cifar10 -c baseline/adversarial-small ;;
        akorn-adam) once "$1" fit "${small[@]}" --trainer.max_epochs 2 ;;
        *) echo "There is no model named $1." >&2 && exit 2 ;;
    esac
}

# A step is MODEL/KIND.
[ $# -gt 0 ] || set -- {opl,akorn,akorn-adam,akorn-n4,adversarial}/{clean,audit,autoattack-rand}
for step; do
    model=${step%/*} kind=${step#*/}
    train "$model"
    case $kind in
        clean) measure "$model" clean 10000 --robustness.attacks {} --robustness.draws 1 ;;
        audit) measure "$model" audit 256 -c eval/audit ;;
        autoattack-rand) measure "$model" autoattack-rand "$([ "$model" = akorn-n4 ] && echo 32 || echo 64)" \
            -c eval/autoattack-rand ;;
        *) echo "There is no measurement named $kind." >&2 && exit 2 ;;
    esac
done
