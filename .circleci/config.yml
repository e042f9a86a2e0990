version: 2.1

executors:
  python:
    docker:
      - image: cimg/python:3.11
    resource_class: large

jobs:
  test:
    executor: python
    steps:
      - checkout
      - run: make quality
      - run:
          command: make test-all
          no_output_timeout: 30m
  check-upstream:
    executor: python
    steps:
      - checkout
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
