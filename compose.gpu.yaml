# Gives the hospitals an NVIDIA GPU, and the image a CUDA build of torch:
#     docker compose -f compose.yaml -f compose.gpu.yaml up --build

x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  prepare:
    build:
      args: {TORCH: cu130}
  hospital-larkmoor: *gpu
  hospital-brindlewick: *gpu
  hospital-tollowmere: *gpu
  hospital-fennick-isle: *gpu
  hospital-oxenhollow: *gpu
  hospital-quillhaven: *gpu
  hospital-marrowgate: *gpu
