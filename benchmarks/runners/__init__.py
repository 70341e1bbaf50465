"""One class a library, driven through its public interface at the fastest settings found.

Runners share method names, so a case calls both sides alike:

- `decode(prompt, count)` times `count` steps of one stream, after the prompt has been prefilled.
- `answer(prompt, count)` does so until the end token, or for `count` new tokens in all.
- `generate(prompts, count)` and `search(prompt, count, beams)` time a whole call for `count` new
  tokens each, and `prefill(prompt)` a prompt up to the first new token.
- `translate(batches, beams)` and `score(texts)` start from text, so they include tokenising.
- `clock_after(prompt, count)` makes `count` new tokens, and gives the time of day.

Each is built in a process of its own. It imports its library only then, or else is itself imported
only by the cases that use it, so that a case needs none but its own peers.
"""

# nextok asks for huge pages itself. This gives them to a peer, where the C library is glibc, and
# stops its allocator from returning large buffers to the system only to fault them in again.
TUNED_ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0"
    ":glibc.malloc.trim_threshold=4000000000"
}
