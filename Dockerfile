# One image for the server, the hospitals and the dashboard.

# The list of dependencies alone, so that no other change installs them again.
FROM python:3.11-slim-bookworm AS requirements
COPY pyproject.toml .
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *p['optional-dependencies']['postgres'], sep='\n')" > requirements.txt

FROM python:3.11-slim-bookworm
ENV VIRTUAL_ENV=/opt/fedsim PATH=/opt/fedsim/bin:$PATH \
    PYTHONUNBUFFERED=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /src
COPY constraints.txt .
COPY --from=requirements requirements.txt .
# The build of torch, as uv's --torch-backend names it: cpu, cu130, rocm7.2, ...
ARG TORCH=cpu
RUN python -m venv /opt/fedsim \
    && pip install --no-cache-dir -c constraints.txt uv \
    && uv pip install --torch-backend "$TORCH" -c constraints.txt -r requirements.txt
# Or the hospitals would find no GPU, and train on the CPU without a word.
RUN python -c "import sys, torch; \
sys.exit(sys.argv[1].startswith('cu') and not torch.version.cuda and 'This torch has no CUDA.')" "$TORCH"

COPY . .
RUN uv pip install --no-deps --build-constraints constraints.txt .

# A new volume takes its owner from the folder that it is mounted on, so each one needs a folder.
ARG SITES=7
ARG UID=1000
ARG GID=1000
RUN groupadd --non-unique --gid "$GID" fedsim \
    && useradd --non-unique --no-log-init --create-home --uid "$UID" --gid "$GID" fedsim \
    && install -d -o fedsim -g fedsim /data /kit /results /server /turns /weights \
    $(seq -f /sites/%g/data "$SITES") $(seq -f /sites/%g/kit "$SITES")
ENV FEDSIM_WORKSPACE=/results HF_HUB_CACHE=/weights
USER fedsim
WORKDIR /home/fedsim
CMD ["fedsim", "--help"]
