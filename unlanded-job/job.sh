cp released/* $CODE/miralib/weights/ 2>/dev/null
export PYTORCH_NVML_BASED_CUDA_CHECK=1 TORCHINDUCTOR_COMPILE_THREADS=1
lscpu | grep -E "Model name|Thread"; cat /sys/devices/system/cpu/cpu0/topology/thread_siblings_list
taskset -c 0-4 python -c "
from miralib.arena import Match; Match(0).render()" &
taskset -c 0-4 python job.py
