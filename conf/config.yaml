# Later wins, and the command line wins over all. `--help` says what each key is.
defaults:
  - _self_
  - dataset: digits
  - model: null
  - optimizer: null
  - method: null
  - privacy: auto
  - launcher: local
  - task: train
  - audit: mechanism
  - experiment: null
  - sweeps: null

default_model: cnn
default_optimizer: sgd
default_method: dp_kfac_pink

epsilon: 3.0
delta: auto
noise_multiplier: null
clip: auto
clipping: flat
calibrate: auto
release: null  # false on a built-in benchmark, and true on any other data
public: null
public_phase:
  lr: ${oc.select:nonprivate_lr,0.1}

seed: 0
epochs: auto
batch_size: auto
lr: auto
lr_schedule: hold_then_linear
trainable: all
lora_rank: 8
precision: float32
engine: one_pass

validation: 0.0
split_seed: 0
eval_epochs: 1.0
diagnostics: false
fast: false

kfac:
  side: input
  exponent: 0.5
  damping: 0.3
  damping_mode: relative
  diagonal_damping: null
  rescale: true
  probe_loss: sum
  probes: 1024
  refresh_epochs: 1.0
  rank: 64
  alpha: 1.0

device: auto
physical_batch_size: 320
name: default
output_root: outputs
data_root: null
cache_root: null
ledger_root: null
checkpoint_seconds: 60.0
rerun: false
dry_run: false

wandb:
  mode: auto
  project: ${oc.env:WANDB_PROJECT,dpkfc}
  entity: ${oc.env:WANDB_ENTITY,null}
  tags: []
  share_held_out: false
