/* Start-up and shutdown, attributes, info objects, and handles as integers. */
#include <stdint.h>
#include <unistd.h>

#include "check.h"

static intptr_t deleted[8];
static int deletions;

static int increment(MPI_Comm comm, int key, void *extra, void *value, void *copy, int *keep) {
    (void)comm, (void)key;
    *(intptr_t *)copy = (intptr_t)value + (intptr_t)extra;
    *keep = 1;
    return MPI_SUCCESS;
}

/* A callback may call MPI, even from within MPI_Finalize. */
static int record(MPI_Comm comm, int key, void *value, void *extra) {
    int finalized;
    (void)key, (void)extra;
    MPI_Finalized(&finalized);
    CHECK(!finalized);
    deleted[deletions++] = (intptr_t)value;
    return MPI_Barrier(comm);
}

static int record_type(MPI_Datatype type, int key, void *value, void *extra) {
    (void)type;
    return record(MPI_COMM_SELF, key, value, extra);
}

static intptr_t attribute(MPI_Comm comm, int key) {
    void *value;
    int flag;
    MPI_Comm_get_attr(comm, key, &value, &flag);
    return flag ? (intptr_t)value : -1;
}

static void attributes_follow_their_callbacks(void) {
    int counted, shared, private;
    MPI_Comm first, second;
    MPI_Comm_create_keyval(increment, record, &counted, (void *)100);
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, &shared, NULL);
    MPI_Keyval_create(MPI_NULL_COPY_FN, MPI_NULL_DELETE_FN, &private, NULL);
    MPI_Comm_dup(WORLD, &first);
    EQUAL(attribute(first, counted), -1);
    MPI_Comm_set_attr(first, counted, (void *)1);
    MPI_Comm_set_attr(first, counted, (void *)2);
    MPI_Comm_set_attr(first, shared, (void *)3);
    MPI_Attr_put(first, private, (void *)4);
    MPI_Comm_dup(first, &second);
    CHECK(attribute(second, counted) == 102 && attribute(second, shared) == 3 && attribute(second, private) == -1);
    EQUAL(attribute(first, private), 4);
    MPI_Attr_delete(first, private);
    EQUAL(attribute(first, private), -1);
    MPI_Comm_delete_attr(first, counted);
    MPI_Comm_free_keyval(&counted);
    EQUAL(counted, MPI_KEYVAL_INVALID);
    MPI_Comm_free(&first), MPI_Comm_free(&second);
    CHECK(deletions == 3 && deleted[0] == 1 && deleted[1] == 2 && deleted[2] == 102);
    MPI_Comm_free_keyval(&shared), MPI_Keyval_free(&private);
}

static int free_own_key(MPI_Comm comm, int key, void *value, void *extra) {
    (void)comm, (void)value, (void)extra;
    return MPI_Comm_free_keyval(&key);
}

static void a_key_can_be_freed_for_as_long_as_it_is_in_use(void) {
    int key;
    MPI_Comm comms[2];
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, free_own_key, &key, NULL);
    EACH(i, 2) MPI_Comm_dup(WORLD, &comms[i]), MPI_Comm_set_attr(comms[i], key, NULL);
    EACH(i, 2) EQUAL(MPI_Comm_free(&comms[i]), MPI_SUCCESS);
}

static void datatypes_have_attributes_too(void) {
    int key, flag;
    void *value;
    MPI_Datatype copy;
    deletions = 0;
    MPI_Type_create_keyval(MPI_TYPE_DUP_FN, record_type, &key, NULL);
    MPI_Type_set_attr(MPI_INT, key, (void *)5);
    MPI_Type_dup(MPI_INT, &copy);
    MPI_Type_get_attr(copy, key, &value, &flag);
    CHECK(flag && value == (void *)5);
    MPI_Type_free(&copy);
    MPI_Type_delete_attr(MPI_INT, key);
    EQUAL(deletions, 2);
    MPI_Type_free_keyval(&key);
}

static void the_world_has_the_predefined_attributes(void) {
    CHECK(*(int *)attribute(WORLD, MPI_TAG_UB) >= 32767);
    EQUAL(*(int *)attribute(WORLD, MPI_HOST), MPI_PROC_NULL);
    EQUAL(*(int *)attribute(WORLD, MPI_IO), MPI_ANY_SOURCE);
    EQUAL(*(int *)attribute(WORLD, MPI_WTIME_IS_GLOBAL), 0);
    EQUAL(*(int *)attribute(WORLD, MPI_APPNUM), 0);
    CHECK(*(int *)attribute(WORLD, MPI_LASTUSEDCODE) >= MPI_ERR_LASTCODE);
}

static void info_keeps_its_pairs_in_order(void) {
    MPI_Info info, copy;
    char text[MPI_MAX_INFO_VAL];
    int flag, number;
    MPI_Info_create(&info);
    MPI_Info_set(info, "zebra", "old");
    MPI_Info_set(info, "mpi_assert_no_any_tag", "true");
    MPI_Info_set(info, "zebra", "stripes");
    MPI_Info_dup(info, &copy);
    MPI_Info_delete(info, "zebra");
    MPI_Info_get(info, "zebra", 9, text, &flag);
    CHECK(!flag);
    MPI_Info_get_nkeys(copy, &number);
    EQUAL(number, 2);
    MPI_Info_get_nthkey(copy, 0, text);
    CHECK(!strcmp(text, "zebra"));
    MPI_Info_get_valuelen(copy, "zebra", &number, &flag);
    CHECK(flag && number == 7);
    MPI_Info_get(copy, "zebra", number, text, &flag);
    CHECK(!strcmp(text, "stripes"));
    MPI_Info_free(&copy);
    CHECK(copy == MPI_INFO_NULL);

    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_info(comm, info);
    MPI_Comm_get_info(comm, &copy);
    MPI_Info_get(copy, "mpi_assert_no_any_tag", 9, text, &flag);
    CHECK(flag && !strcmp(text, "true"));
    MPI_Info_get(MPI_INFO_ENV, "maxprocs", 9, text, &flag);
    CHECK(flag && atoi(text) == size);
    MPI_Info_free(&copy), MPI_Info_free(&info), MPI_Comm_free(&comm);
}

#define SURVIVES(kind, handle) CHECK(MPI_##kind##_f2c(MPI_##kind##_c2f(handle)) == (handle))

static void handles_survive_being_integers(void) {
    MPI_Comm comm;
    MPI_Group group;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_group(comm, &group);
    MPI_Isend(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, comm, &request);
    SURVIVES(Comm, comm), SURVIVES(Comm, WORLD), SURVIVES(Comm, MPI_COMM_NULL);
    SURVIVES(Group, group), SURVIVES(Group, MPI_GROUP_EMPTY);
    SURVIVES(Request, request), SURVIVES(Request, MPI_REQUEST_NULL);
    SURVIVES(Type, MPI_DOUBLE), SURVIVES(Type, MPI_DATATYPE_NULL), SURVIVES(Op, MPI_SUM);
    SURVIVES(Info, MPI_INFO_ENV), SURVIVES(Errhandler, MPI_ERRORS_RETURN);
    SURVIVES(Message, MPI_MESSAGE_NO_PROC), SURVIVES(File, MPI_FILE_NULL);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Group_free(&group), MPI_Comm_free(&comm);
}

static void the_machine_is_described(void) {
    char name[MPI_MAX_PROCESSOR_NAME], host[256], *memory;
    int length;
    MPI_Get_processor_name(name, &length);
    gethostname(host, sizeof host);
    CHECK(length > 0 && length == (int)strlen(name) && !strncmp(name, host, length));
    double before = MPI_Wtime();
    usleep(2000);
    CHECK(MPI_Wtime() - before >= 0.002 && MPI_Wtick() > 0);
    MPI_Alloc_mem(100, MPI_INFO_NULL, &memory);
    memset(memory, 1, 100);
    MPI_Free_mem(memory);
    EQUAL(MPI_Pcontrol(1, "ignored"), MPI_SUCCESS);
}

static void check_phase(int initialized, int finalized) {
    int flag, major, minor;
    MPI_Initialized(&flag);
    EQUAL(flag, initialized);
    MPI_Finalized(&flag);
    EQUAL(flag, finalized);
    MPI_Get_version(&major, &minor);
#ifdef MPICH /* One library serves the headers of every release. */
    CHECK(major == 5 && minor == 0);
#else
    CHECK(major == MPI_VERSION && minor == MPI_SUBVERSION);
#endif
}

int main(void) {
    check_phase(0, 0);
    start();
    check_phase(1, 0);
    attributes_follow_their_callbacks();
    a_key_can_be_freed_for_as_long_as_it_is_in_use();
    datatypes_have_attributes_too();
    the_world_has_the_predefined_attributes();
    info_keeps_its_pairs_in_order();
    handles_survive_being_integers();
    the_machine_is_described();

    deletions = 0;
    EACH(i, 3) {
        int key;
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, record, &key, NULL);
        MPI_Comm_set_attr(MPI_COMM_SELF, key, (void *)(intptr_t)i);
    }
    finish();
    check_phase(1, 1);
    CHECK(deletions == 3 && deleted[0] == 2 && deleted[2] == 0);
    return 0;
}
