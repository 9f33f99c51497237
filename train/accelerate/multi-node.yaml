# FSDP2 on several machines, which must share the run folder and the data. On each, run
#   accelerate launch --config_file multi-node.yaml --machine_rank N --main_process_ip FIRST_MACHINE train/run.py ...
# For DDP, set distributed_type to MULTI_GPU and delete fsdp_config.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16  # over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # the trainer chooses its own; see --dtype
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # false keeps each layer whole until its backward pass: faster, in more memory
