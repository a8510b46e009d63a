name: Images
on:
  push:
    branches: [main]
  pull_request:
    paths: [Dockerfile, constraints.txt, pyproject.toml, .github/workflows/images.yml]
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda, neuron]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the accelerators' libraries
        if: matrix.target != 'cpu'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache
      - name: Build
        run: docker build --target "$TARGET" --tag tokenmill .
      - name: Import the server
        run: docker run --rm --entrypoint python tokenmill -c 'import tokenmill.cli.serve, torch'
      - name: Serve a model, generate, and shut down
        if: matrix.target == 'cpu'
        run: |
          docker run --detach --name smoke --publish 127.0.0.1:8080:8080 --env API_KEY=smoke \
            tokenmill --model-id HuggingFaceTB/SmolLM2-135M-Instruct
          trap 'docker logs smoke' EXIT
          curl --fail --retry 120 --retry-delay 5 --retry-all-errors http://127.0.0.1:8080/health
          docker exec smoke python -m tokenmill.probe
          curl --fail http://127.0.0.1:8080/generate --header 'Authorization: Bearer smoke' \
            --data '{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 4}}' \
            | grep Paris
          docker stop --time 30 smoke
          test "$(docker wait smoke)" = 0
