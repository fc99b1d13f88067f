# Written by `laya-plugins export ray`. The wheel is a copy of the installation that ran it.
# This image suits GPUs too: pip brings CUDA's libraries, and Ray's -gpu image has older ones.
FROM rayproject/ray:$ray-py311
COPY dist/ /tmp/dist/
RUN $install
ENV RAY_USAGE_STATS_ENABLED=0
WORKDIR /home/ray
$copy
