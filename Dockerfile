# One image for GPU hosts and CPU: torch's wheel carries the CUDA libraries. See docs/cluster.md.
# Any base with Python 3.11 or newer and g++ will do, or a Debian or Ubuntu whose apt has them.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# torch.compile needs a compiler and Python's headers.
RUN packages=; \
    command -v g++ >/dev/null || packages=g++; \
    python3 -c 'import ensurepip' 2>/dev/null || packages="$packages ca-certificates python3-venv"; \
    python3 -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null \
        || packages="$packages python3-dev"; \
    if [ -n "$packages" ]; then \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $packages \
        && rm -rf /var/lib/apt/lists/*; \
    fi \
    && python3 -m venv /opt/venv \
    && useradd --create-home --non-unique --uid 1000 trainer \
    # Open to all, so that `docker run --user` works too.
    && install -d -m 1777 /home/trainer /home/trainer/.cache /workspace /workspace/outputs

# The dependencies come first, so that a change to the code does not install them again.
ARG PIP_EXTRA_INDEX_URL
COPY pyproject.toml constraints.txt /opt/nemo-like/
RUN --mount=type=cache,target=/root/.cache/pip cd /opt/nemo-like \
    && python3 -c 'import tomllib; \
project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
extras = project["optional-dependencies"]; \
print(*project["dependencies"], *extras["mlflow"], *extras["peft"], *extras["tensorboard"], sep="\n")' \
        > requirements.txt \
    && /opt/venv/bin/pip install --constraint constraints.txt --requirement requirements.txt

COPY . /opt/nemo-like/
RUN --mount=type=cache,target=/root/.cache/pip /opt/venv/bin/pip install --no-deps /opt/nemo-like

# The NVIDIA_ variables have enroot and the NVIDIA runtime bring in the host's driver.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/home/trainer \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /workspace
VOLUME ["/home/trainer/.cache", "/workspace/outputs"]
# No shell in between: arguments arrive unchanged, and so does the SIGTERM of `docker stop`.
ENTRYPOINT ["nemo-like"]
