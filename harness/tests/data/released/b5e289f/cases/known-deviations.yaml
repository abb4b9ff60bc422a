# What the supported releases really get wrong on the built-in cases. Use it with --known-deviations,
# and add your own. The list is strict: an entry whose check passes fails the run until it is removed.
version: 1
deviations:
  - &recounted
    check: test_counters_count_each_request_once
    case: qwen30-trace-preemption
    vllm: "==0.22.1"
    reason: The prefix-cache counters count a request again at every step that it waits for room.
  - {<<: *recounted, vllm: "==0.11.2"}

  - &whole-prompt
    check: test_cached_tokens_equal_the_estimate
    case: qwen30-trace-lmcache-evicting
    lmcache: "==0.4.7"
    reason: A prompt that LMCache has in full is reported as fully cached, though its last token is computed.
  - {<<: *whole-prompt, case: qwen30-trace-lmcache-two-tier}
  - {<<: *whole-prompt, check: test_log_agrees_with_usage}
  - {<<: *whole-prompt, check: test_log_agrees_with_usage, case: qwen30-trace-lmcache-two-tier}

  - check: test_external_hits_equal_the_estimate
    case: qwen30-trace-lmcache-two-tier
    lmcache: "==0.4.7"
    reason: With vLLM's own cache on, chunks stay read-locked after their request, and eviction passes them over.
