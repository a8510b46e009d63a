# docker compose up           a chat model on the CPU, at port 8080
# docker compose up seq2seq   a translator, at 8081
# docker compose up memory    a Llama that remembers, on a GPU, at 8082; it needs API_KEY
# docker compose up inf2      Mistral-7B on Inferentia2, at 8083
# Ports are published on loopback. Set API_KEY before you publish them further.
name: tokenmill

x-common: &common
  restart: unless-stopped
  stop_grace_period: 35s # GRACEFUL_TERMINATION_TIMEOUT is 25
  volumes:
    - models:/data
    - kernels:/cache
    - memories:/memories

x-secrets: &secrets
  API_KEY: ${API_KEY:-}
  HF_TOKEN: ${HF_TOKEN:-}

services:
  cpu:
    <<: *common
    build: { context: ., target: cpu }
    ports: ["127.0.0.1:8080:8080"]
    environment:
      <<: *secrets
      MODEL_ID: ${MODEL_ID:-}
      PREFIX_CACHE_DIR: ${PREFIX_CACHE_DIR:-} # /memories keeps conversations' KV over restarts

  seq2seq:
    <<: *common
    profiles: [seq2seq]
    build: { context: ., target: cpu }
    ports: ["127.0.0.1:8081:8080"]
    environment:
      <<: *secrets
      MODEL_ID: ${MODEL_ID:-google-t5/t5-small}

  memory:
    <<: *common
    profiles: [memory]
    build: { context: ., target: cuda }
    ports: ["127.0.0.1:8082:8080"]
    environment:
      <<: *secrets
      MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      BACKEND: memory
      PREFIX_CACHE_DIR: ${PREFIX_CACHE_DIR:-}
      ALLOW_UNAUTHENTICATED: ${ALLOW_UNAUTHENTICATED:-} # in place of API_KEY
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  inf2:
    <<: *common
    profiles: [inf2]
    build: { context: ., target: neuron }
    ports: ["127.0.0.1:8083:8080"]
    devices: [/dev/neuron0]
    environment:
      <<: *secrets
      MODEL_ID: ${MODEL_ID:-}

volumes:
  models:
  kernels:
  memories:
