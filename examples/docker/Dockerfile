FROM pytorch/pytorch:2.5.1-cuda12.4-cudnn9-devel

# docker build sees no GPU, so say which ones the image is for.
ARG TARGETS="8.0;8.9;9.0"
ENV FORCE_CUDA=1 TORCH_CUDA_ARCH_LIST=${TARGETS}

WORKDIR /app
COPY requirements.txt .
COPY third_party/pytest-gpucompat /opt/pytest-gpucompat
RUN pip install --no-cache-dir -r requirements.txt /opt/pytest-gpucompat

# The build fails here on a binary that will not load, has no CUDA code, or lacks code for a target.
RUN pytest -p no:cacheprovider --gpucompat-only --gpucompat-device=cpu --gpucompat-target="${TARGETS}" -k binary

COPY . .
