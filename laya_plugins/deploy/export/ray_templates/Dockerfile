# Written by `laya-plugins export ray`. The wheel is the laya-plugins that wrote it.
FROM rayproject/ray:$ray-py311$flavour
COPY dist/ /tmp/dist/
RUN pip install --no-cache-dir "/tmp/dist/$wheel[$extras]"$on_gpu
# This compiles the kernels now, and not in each new pod.
RUN python -c "import shared_core.runtime, shared_core.models.compiled.rung"
ENV RAY_USAGE_STATS_ENABLED=0
WORKDIR /home/ray
$copy
