# An image for `shardwright serve`, with PyTorch for the dense layers of packages:
#
#   pip wheel . -w dist
#   docker build -f Containerfile -t shardwright .
#
# TORCH must be at least the version that made the package. TORCH= leaves it out, for tables alone.
FROM python:3.12-slim
ARG TORCH=torch==2.14.1
COPY dist/shardwright-*.whl /tmp/wheels/
RUN pip install --no-cache-dir /tmp/wheels/*.whl $TORCH
USER 65532
EXPOSE 8000 8001
ENTRYPOINT ["shardwright"]
CMD ["serve", "--help"]
