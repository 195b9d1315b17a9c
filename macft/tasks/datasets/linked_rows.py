"""Groups rows for search, so that a held-out query shares neither its text nor its passage with a training row."""

import numpy as np

from macft.data.examples import Examples
from macft.tasks.common.retrieval_rows import POSITIVE, keys_of_queries

# A passage that answers more queries than this is a class, as an FAQ's entry is. To hold out all its rows would keep
# the model from learning it, and new queries for it are what the model will meet.
_MAX_QUERIES_OF_A_LINKING_PASSAGE = 20


def linked_groups(examples: Examples) -> np.ndarray:
    """Returns (examples,): the number of the first row that each is linked to, by a chain of queries and positives."""
    assert examples.text_keys is not None
    # Each distinct text is a node of a graph, whether it is a query, a passage or both.
    keys, nodes = np.unique(examples.text_keys, return_inverse=True)
    nodes = nodes.reshape(-1, 2)
    edges = _linking_pairs(nodes[examples.relevance == POSITIVE])
    component_of_node = _components(edges, node_count=len(keys))

    # An example is in its query's component, even if it is a negative that lies in another.
    query_nodes = nodes[:, 0]
    _, first_examples, group_of_example = np.unique(
        component_of_node[query_nodes], return_index=True, return_inverse=True
    )
    first_rows = examples.rows[first_examples]
    return first_rows[group_of_example]


def _linking_pairs(pairs: np.ndarray) -> np.ndarray:
    """Returns those of the (pairs, 2) queries and positives whose positive is not a class, each once."""
    pairs = np.unique(pairs, axis=0)
    passages = pairs[:, 1]
    query_counts = np.bincount(passages)
    return pairs[query_counts[passages] <= _MAX_QUERIES_OF_A_LINKING_PASSAGE]


def _components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Returns (nodes,): the number of each node's connected component, in the graph with these (edges, 2)."""
    from scipy.sparse import coo_array  # Slow to import.
    from scipy.sparse.csgraph import connected_components

    # An edge is one entry of the adjacency matrix.
    weights = np.ones(len(edges), bool)
    graph = coo_array((weights, tuple(edges.T)), shape=(node_count, node_count))
    _, component_of_node = connected_components(graph, directed=False)
    return np.asarray(component_of_node)


def rows_with_a_training_query(train: Examples, valid: Examples) -> np.ndarray:
    """Returns the numbers of the validation rows that training has given away. The two may search one corpus.

    Those are the rows whose query a training row has, and those whose query and positive one has the other way round,
    as it may where the texts are paraphrases.
    """
    has_training_query = np.isin(keys_of_queries(valid), keys_of_queries(train))
    is_seen = has_training_query | _is_reversed_in_training(train, valid)
    return np.unique(valid.rows[is_seen])


def _is_reversed_in_training(train: Examples, valid: Examples) -> np.ndarray:
    """Marks the validation examples that are a positive, and whose query answers that in training: (examples,)."""
    assert train.text_keys is not None and valid.text_keys is not None
    pairs = train.text_keys[train.relevance == POSITIVE]
    # Few positives are also queries, so the set stays small however many rows there are.
    pairs = pairs[np.isin(pairs[:, 1], keys_of_queries(valid))]
    reversed_pairs = {(passage, query) for query, passage in pairs.tolist()}
    is_reversed = []
    for pair in valid.text_keys.tolist():
        is_reversed.append(tuple(pair) in reversed_pairs)
    return np.logical_and(is_reversed, valid.relevance == POSITIVE)
