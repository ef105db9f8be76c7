# The finis command, with the Topic controller's extra and the examples. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t finis .
#
# For your own operator, start FROM that image and COPY your project to /app.

FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY examples examples
RUN python -m venv /opt/finis && /opt/finis/bin/pip install --no-cache-dir ".[topic]"

FROM python:3.13-slim
COPY --from=build /opt/finis /opt/finis
ENV PATH=/opt/finis/bin:$PATH PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1
# So that the image can take the place of Metacontroller's.
COPY deploy/metacontroller /usr/bin/metacontroller
RUN chmod 755 /usr/bin/metacontroller
WORKDIR /app
COPY examples examples
# A number, so that the kubelet can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["finis"]
