"""A reward that other processes can import."""


def distinct_tokens(completion_ids, word, **_):
    return [len(set(ids)) + len(x) for ids, x in zip(completion_ids, word, strict=True)]
