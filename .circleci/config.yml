version: 2.1

executors:
  python:
    docker:
      - image: cimg/python:3.11
    resource_class: large

commands:
  install:
    steps:
      - checkout
      - restore_cache:
          key: &cache installed-{{ checksum "requirements-dev.txt" }}-{{ checksum "pyproject.toml" }}-{{ checksum "utils/releases.py" }}
      - run:
          name: Install torch's CPU build, and then the rest
          command: |
            python -m venv .venv
            .venv/bin/python -m pip install --quiet uv
            .venv/bin/uv pip install --python .venv --torch-backend cpu $(grep '^torch==' requirements-dev.txt)
            make install
            test -d .releases/torch-2.11 ||
              .venv/bin/uv pip install --python .venv --torch-backend cpu --no-deps --target .releases/torch-2.11 torch==2.11.0

jobs:
  test:
    executor: python
    steps:
      - install
      - run: make quality
      - run:
          command: make test-all
          no_output_timeout: 30m
      - save_cache:
          key: *cache
          paths: [.venv, .releases, ~/.cache/huggingface]
  check-upstream:
    executor: python
    steps:
      - install
      - run:
          command: make check-upstream VERSION=latest
          no_output_timeout: 30m

workflows:
  test:
    jobs:
      - test
  weekly:
    triggers:
      - schedule:
          cron: "0 6 * * 1"
          filters:
            branches:
              only: main
    jobs:
      - check-upstream
