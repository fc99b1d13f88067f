# Written by `laya-plugins export ray`. The wheel is a copy of the installation that ran it.
FROM rayproject/ray:$ray-py311$image_suffix
COPY dist/ /tmp/dist/
RUN pip install --no-cache-dir "/tmp/dist/$wheel[$extras]"$install_gpu_runtime
# Compile the Numba kernels at build time, so that each new pod does not have to.
RUN python -c "import shared_core.runtime.runtime, shared_core.models.compiled.rung"
ENV RAY_USAGE_STATS_ENABLED=0
WORKDIR /home/ray
$copy
