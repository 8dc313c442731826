/* The methods that both peers have and that are not their C procedures' twins: most take arrays of objects or of
 * bools. */

#include "objects.h"

/* Room for a converted array, until the method returns or throws. */
static void free_array(void *array) { free(*(void **)array); }
#define ARRAY(Type, name, count, element)                                                                     \
    int name##_count = (count) > 0 ? (count) : 0;                                                             \
    __attribute__((cleanup(free_array))) Type *name = calloc(name##_count + 1, sizeof(Type));                 \
    if (!name)                                                                                                \
        PMPI_Abort(MPI_COMM_WORLD, MPI_ERR_NO_MEM);                                                           \
    for (int i = 0; i < name##_count; i++)                                                                    \
    name[i] = element

void *clone_comm(void *comm, const void *table) {
    MPI_Comm made = MPI_COMM_NULL;
    if (HELD(Comm, comm) != MPI_COMM_NULL)
        CHECK(Comm, HELD(Comm, comm), MPI_Comm_dup(HELD(Comm, comm), &made));
    struct object *clone = cxx_new(sizeof *clone);
    *clone = (struct object){table, .Comm = made};
    return clone;
}

void Comm_Alltoallw(struct object *this, void *from, int *from_counts, int *from_offsets, struct object *from_types,
                    void *to, int *to_counts, int *to_offsets, struct object *to_types) {
    int is_inter = 0, peers = 0;
    PMPI_Comm_test_inter(this->Comm, &is_inter);
    (is_inter ? PMPI_Comm_remote_size : PMPI_Comm_size)(this->Comm, &peers);
    ARRAY(MPI_Datatype, sent, from == MPI_IN_PLACE ? 0 : peers, from_types[i].Datatype);
    ARRAY(MPI_Datatype, received, peers, to_types[i].Datatype);
    CHECK(Comm, this->Comm,
          MPI_Alltoallw(from, from_counts, from_offsets, sent, to, to_counts, to_offsets, received, this->Comm));
}
EXPORT(_ZNK3MPI4Comm9AlltoallwEPKvPKiS4_PKNS_8DatatypeEPvS4_S4_S7_, Comm_Alltoallw)

RETURNS_OBJECT(Intracomm_Create_cart, struct object *this, int count, int *sizes, _Bool *periods, _Bool reorder) {
    MPI_Comm made = MPI_COMM_NULL;
    ARRAY(int, flags, count, periods[i]);
    CHECK(Comm, this->Comm, MPI_Cart_create(this->Comm, count, sizes, flags, reorder, &made));
    return CONSTRUCT(RESULT, Cartcomm, Comm, made);
}
EXPORT(_ZNK3MPI9Intracomm11Create_cartEiPKiPKbb, Intracomm_Create_cart)

void Cartcomm_Get_topo(struct object *this, int count, int *sizes, _Bool *periods, int *coordinates) {
    ARRAY(int, flags, count, 0);
    CHECK(Comm, this->Comm, MPI_Cart_get(this->Comm, count, sizes, flags, coordinates));
    for (int i = 0; i < count; i++)
        periods[i] = flags[i];
}
EXPORT(_ZNK3MPI8Cartcomm8Get_topoEiPiPbS1_, Cartcomm_Get_topo)

int Cartcomm_Map(struct object *this, int count, int *sizes, _Bool *periods) {
    int rank = MPI_UNDEFINED;
    ARRAY(int, flags, count, periods[i]);
    CHECK(Comm, this->Comm, MPI_Cart_map(this->Comm, count, sizes, flags, &rank));
    return rank;
}
EXPORT(_ZNK3MPI8Cartcomm3MapEiPKiPKb, Cartcomm_Map)

RETURNS_OBJECT(Cartcomm_Sub, struct object *this, _Bool *remain) {
    MPI_Comm made = MPI_COMM_NULL;
    int count = 0;
    CHECK(Comm, this->Comm, PMPI_Cartdim_get(this->Comm, &count));
    ARRAY(int, flags, count, remain[i]);
    CHECK(Comm, this->Comm, MPI_Cart_sub(this->Comm, flags, &made));
    return CONSTRUCT(RESULT, Cartcomm, Comm, made);
}
EXPORT(_ZNK3MPI8Cartcomm3SubEPKb, Cartcomm_Sub)

void Datatype_Get_contents(struct object *this, int integer_count, int address_count, int count, int *integers,
                           MPI_Aint *addresses, struct object *datatypes) {
    ARRAY(MPI_Datatype, handles, count, MPI_DATATYPE_NULL);
    CHECK(Comm, MPI_COMM_WORLD,
          MPI_Type_get_contents(this->Datatype, integer_count, address_count, count, integers, addresses, handles));
    for (int i = 0; i < count; i++)
        datatypes[i].Datatype = handles[i];
}
EXPORT(_ZNK3MPI8Datatype12Get_contentsEiiiPiPlPS0_, Datatype_Get_contents)

void Datatype_Unpack(struct object *this, void *packed, int bytes, void *to, int count, int *position,
                     struct object *comm) {
    CHECK(Comm, comm->Comm, MPI_Unpack(packed, bytes, position, to, count, this->Datatype, comm->Comm));
}
EXPORT(_ZNK3MPI8Datatype6UnpackEPKviPviRiRKNS_4CommE, Datatype_Unpack)

#ifdef OPEN_MPI
static MPI_Comm spawn(MPI_Comm comm, int count, char **commands, char ***arguments, int *sizes, struct object *infos,
                      int root, int *codes) {
    MPI_Comm made = MPI_COMM_NULL;
    int rank = -1;
    PMPI_Comm_rank(comm, &rank);
    ARRAY(MPI_Info, handles, rank == root ? count : 0, infos[i].Info);
    MPI_Comm_spawn_multiple(count, commands, arguments, sizes, handles, root, comm, &made, codes);
    return made;
}

#define SPAWN_PARAMETERS struct object *this, int count, char **commands, char ***words, int *sizes, void *infos, int root
#define SPAWNED(codes) CONSTRUCT(RESULT, Intercomm, Comm, spawn(this->Comm, count, commands, words, sizes, infos, root, codes))
RETURNS_OBJECT(Intracomm_Spawn_multiple, SPAWN_PARAMETERS) { return SPAWNED(MPI_ERRCODES_IGNORE); }
RETURNS_OBJECT(Intracomm_Spawn_multiple_long, SPAWN_PARAMETERS, int *codes) { return SPAWNED(codes); }
EXPORT(_ZN3MPI9Intracomm14Spawn_multipleEiPPKcPS3_PKiPKNS_4InfoEi, Intracomm_Spawn_multiple)
EXPORT(_ZN3MPI9Intracomm14Spawn_multipleEiPPKcPS3_PKiPKNS_4InfoEiPi, Intracomm_Spawn_multiple_long)
#endif
