/* Graph topologies, and collectives among neighbours. */
#include "check.h"

/* On a ring of one or two, the same rank is on both sides, and each block must still find its place. */
static void a_block_sent_down_an_axis_arrives_from_above(void) {
    MPI_Comm grid;
    MPI_Cart_create(WORLD, 2, (int[]){size, 1}, (int[]){1, 0}, 0, &grid);
    int out[4], *in = blank(4);
    EACH(i, 4) out[i] = pattern(rank, 0, i);
    MPI_Neighbor_alltoall(out, 1, MPI_INT, in, 1, MPI_INT, grid);
    EQUAL(in[0], pattern(left, 0, 1));
    EQUAL(in[1], pattern(right, 0, 0));
    CHECK(in[2] == -1 && in[3] == -1);
}

static void a_graph_is_known_whole_at_every_rank(void) {
    int *index = blank(size), *edges = blank(2 * size), found[2], kind, nodes, count;
    EACH(i, size) index[i] = 2 * i + 2, edges[2 * i] = (i + 1) % size, edges[2 * i + 1] = (i + size - 1) % size;
    MPI_Comm ring, copy;
    MPI_Graph_create(WORLD, size, index, edges, 1, &ring);
    MPI_Comm_dup(ring, &copy);
    MPI_Topo_test(copy, &kind);
    EQUAL(kind, MPI_GRAPH);
    MPI_Graphdims_get(copy, &nodes, &count);
    CHECK(nodes == size && count == 2 * size);
    MPI_Graph_neighbors(copy, rank, 2, found);
    CHECK(found[0] == right && found[1] == left);
    int *in = blank(5);
    MPI_Neighbor_allgatherv(filled(2, rank, 0), 2, MPI_INT, in, (int[]){2, 2}, (int[]){3, 0}, MPI_INT, copy);
    HOLDS(in + 3, 2, right, 0);
    HOLDS(in, 2, left, 0);
    edges[0] = size;
    FAILS(MPI_Graph_create(WORLD, size, index, edges, 0, &ring), MPI_ERR_RANK);
    FAILS(MPI_Neighbor_allgather(in, 1, MPI_INT, edges, 1, MPI_INT, WORLD), MPI_ERR_TOPOLOGY);
}

/* The last rank alone knows the edges, which lead from rank 0 to every rank. */
static void a_distributed_graph_tells_each_rank_its_edges(void) {
    int *all = blank(size), *weights = blank(size), source, weight, in, out, weighted;
    EACH(i, size) all[i] = i, weights[i] = 10 + i;
    MPI_Comm star;
    MPI_Dist_graph_create(WORLD, rank == size - 1, (int[]){0}, &size, all, weights, MPI_INFO_NULL, 0, &star);
    MPI_Dist_graph_neighbors_count(star, &in, &out, &weighted);
    CHECK(in == 1 && out == (rank ? 0 : size) && weighted);
    MPI_Dist_graph_neighbors(star, 1, &source, &weight, out, all, weights);
    CHECK(source == 0 && weight == 10 + rank);
    MPI_Request request;
    MPI_Neighbor_alltoall_init(weights, 1, MPI_INT, &weight, 1, MPI_INT, star, MPI_INFO_NULL, &request);
    EACH(round, 3) {
        EACH(i, out) weights[i] = pattern(round, all[i], 0);
        MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        EQUAL(weight, pattern(round, rank, 0));
    }
    MPI_Request_free(&request);
    MPI_Dist_graph_create_adjacent(WORLD, 1, &left, MPI_UNWEIGHTED, 2, (int[]){MPI_PROC_NULL, right}, MPI_UNWEIGHTED,
                                   MPI_INFO_NULL, 0, &star);
    MPI_Dist_graph_neighbors_count(star, &in, &out, &weighted);
    CHECK(!weighted);
    MPI_Ineighbor_allgather(&rank, 1, MPI_INT, &source, 1, MPI_INT, star, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EQUAL(source, left);
}

int main(void) {
    start();
    return_errors();
    RUN(a_block_sent_down_an_axis_arrives_from_above());
    RUN(a_graph_is_known_whole_at_every_rank());
    RUN(a_distributed_graph_tells_each_rank_its_edges());
    return finish();
}
