"""Groups rows for search, so that a held-out query shares neither its text nor its passage with a training row."""

import numpy as np

from macft.data.examples import Examples
from macft.tasks.common.retrieval_rows import POSITIVE

# A passage that answers more queries than this is a class, as an FAQ's entry is. To hold out all its rows would keep
# the model from learning it, and new queries for it are what the model will meet.
_MAX_QUERIES_OF_A_LINKING_PASSAGE = 20


def linked_groups(examples: Examples) -> np.ndarray:
    """Returns (examples,): the number of the first row that each is linked to, by a chain of queries and positives."""
    from scipy.sparse import coo_array  # Slow to import.
    from scipy.sparse.csgraph import connected_components

    assert examples.text_keys is not None
    keys, nodes = np.unique(examples.text_keys, return_inverse=True)
    nodes = nodes.reshape(-1, 2)
    queries, passages = np.unique(nodes[examples.relevance == POSITIVE], axis=0).T
    query_counts = np.bincount(passages, minlength=len(keys))
    is_link = query_counts[passages] <= _MAX_QUERIES_OF_A_LINKING_PASSAGE
    edges = (queries[is_link], passages[is_link])
    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(keys), len(keys)))
    _, component_of_node = connected_components(graph, directed=False)

    _, first_examples, group_of_example = np.unique(
        component_of_node[nodes[:, 0]], return_index=True, return_inverse=True
    )
    return examples.rows[first_examples][group_of_example]


def rows_with_a_training_query(train: Examples, valid: Examples) -> np.ndarray:
    """Returns the numbers of the validation rows whose query a training row has. The two may search one corpus."""
    assert train.text_keys is not None and valid.text_keys is not None
    is_seen = np.isin(valid.text_keys[:, 0], train.text_keys[:, 0])
    return np.unique(valid.rows[is_seen])
