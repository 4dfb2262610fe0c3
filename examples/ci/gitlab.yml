# Include from .gitlab-ci.yml. The runners have your Paddle build and paddle-parity installed,
# and the repository has the settings and known failures of docs/vendor/gate.md.
default:
  tags: [mydev]

shard:
  stage: test
  parallel: 2
  script:
    - parity run --parity-shard "$CI_NODE_INDEX/$CI_NODE_TOTAL" --parity-report "shard-$CI_NODE_INDEX" --junitxml "shard-$CI_NODE_INDEX/junit.xml"
  artifacts:
    when: always
    paths: [shard-*]
    reports:
      junit: shard-*/junit.xml

gate:
  stage: .post
  when: always # so that a missing shard is an error, and not a skipped job
  script:
    - parity merge shard-* -o report
  artifacts:
    when: always
    paths: [report]
