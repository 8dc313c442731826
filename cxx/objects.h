/* How the objects and classes of the peers' C++ bindings are laid out, by the Itanium C++ ABI.
 *
 * An object is a pointer into its class's table of virtual methods, and then a handle or a status. */
#ifndef OBJECTS_H
#define OBJECTS_H

#include <mpi.h>
#include <stdlib.h>

#define PUBLIC __attribute__((visibility("default")))
/* Gives a function of the same file an exported name. */
#define EXPORT(name, target) __asm__(".globl " #name "\n.set " #name ", " #target);

struct object {
    const void *table;
    union {
        MPI_Comm Comm;
        MPI_Datatype Datatype;
        MPI_Errhandler Errhandler;
        MPI_File File;
        MPI_Group Group;
        MPI_Info Info;
        MPI_Op Op;
        MPI_Request Request;
        MPI_Win Win;
    };
};

#define HELD(Kind, object) (*(MPI_##Kind *)((char *)(object) + sizeof(void *)))
/* An object's vtable pointer points past the table's first two words. */
#define TABLE(Class) (Class##_table + 2)
#define AS_OBJECT(Class, Kind, handle) ((struct object){TABLE(Class), .Kind = handle})
#define CONSTRUCT(address, Class, Kind, handle) (*(address) = AS_OBJECT(Class, Kind, handle), address)

/* The caller has room for a result of class type. Arm passes its address in x8, which C cannot name. */
#ifdef __aarch64__
#define RETURNS_OBJECT(name, ...)                                                                                 \
    void name(void);                                                                                              \
    __asm__(".pushsection .text\n.balign 4\n.globl " #name "\n.hidden " #name "\n.type " #name ", %function\n"    \
            #name ":\nhint 34\nfmov d0, x8\nb " #name "_body\n.popsection");                                      \
    static __attribute__((used)) struct object *name##_body(double result, ##__VA_ARGS__)
#define RESULT ((union { double bits; struct object *address; }){result}.address)
#else
#define RETURNS_OBJECT(name, ...) struct object *name(struct object *result, ##__VA_ARGS__)
#define RESULT result
#endif

/* Weak, because this library is also loaded into programs that have no C++. See runtime.c. */
#define ROOT_CLASS "_ZTVN10__cxxabiv117__class_type_infoE"
#define DERIVED_CLASS "_ZTVN10__cxxabiv120__si_class_type_infoE"
extern PUBLIC const void *const root_class[] __asm__(ROOT_CLASS) __attribute__((weak));
extern PUBLIC const void *const derived_class[] __asm__(DERIVED_CLASS) __attribute__((weak));

/* A std::type_info: its own table, a name, and the base if there is one. */
#define TYPE(Class, name, table, base)                                                       \
    PUBLIC const char Class##_name[] __asm__("_ZTS" name) = name;                            \
    PUBLIC const void *Class##_words[] __asm__("_ZTI" name) = {table + 2, Class##_name base};
#define AND_BASE(Base) , Base##_words
#define ROOT_TYPE(Class, name) TYPE(Class, name, root_class, )
#define DERIVED_TYPE(Class, name, Base) TYPE(Class, name, derived_class, AND_BASE(Base))

#define VIRTUAL_METHODS(Class, name, ...) \
    PUBLIC const void *const Class##_table[] __asm__("_ZTV" name) = {0, Class##_words, Class##_destroy, Class##_delete, __VA_ARGS__};

#define DESTRUCTORS(Class, deleting, whole, base)                 \
    void Class##_destroy(void) {}                                 \
    void Class##_delete(void *object) { cxx_delete(object); }     \
    EXPORT(deleting, Class##_delete) EXPORT(whole, Class##_destroy) EXPORT(base, Class##_destroy)

#define OBJECT(symbol, Class, Kind, handle) PUBLIC struct object symbol = {TABLE(Class), .Kind = handle};
#define CONSTANT(symbol, value) PUBLIC __typeof__(value) const symbol = value;

#define DECLARE(Class, counted) extern PUBLIC const void *const Class##_table[] __asm__("_ZTVN3MPI" #counted "E");
DECLARE(Cartcomm, 8Cartcomm) DECLARE(Comm, 4Comm) DECLARE(Datatype, 8Datatype) DECLARE(Errhandler, 10Errhandler)
DECLARE(File, 4File) DECLARE(Graphcomm, 9Graphcomm) DECLARE(Grequest, 8Grequest) DECLARE(Group, 5Group)
DECLARE(Info, 4Info) DECLARE(Intercomm, 9Intercomm) DECLARE(Intracomm, 9Intracomm) DECLARE(Op, 2Op)
DECLARE(Prequest, 8Prequest) DECLARE(Request, 7Request) DECLARE(Status, 6Status) DECLARE(Win, 3Win)

#ifdef MPICH
DECLARE(Exception, 9Exception) DECLARE(Nullcomm, 8Nullcomm)
#define NULL_COMM Nullcomm
/* On MPICH's ABI the C procedure returns its error, and the method throws it. */
void check_Comm(MPI_Comm owner, int code);
void check_File(MPI_File owner, int code);
void check_Win(MPI_Win owner, int code);

#define CHECK(Kind, owner, call)        \
    do {                                \
        int code = call;                \
        if (code != MPI_SUCCESS)        \
            check_##Kind(owner, code);  \
    } while (0)
#else
DECLARE(Comm_Null, 9Comm_Null)
#define NULL_COMM Comm_Null
#define CHECK(Kind, owner, call) (void)(call)
#endif

/* The type_info of the classes without a base, and of those with one. Each list ends with a null. */
extern const void **const root_types[], **const derived_types[];

/* C++'s own new, delete and throw. */
void *cxx_new(size_t bytes);
void cxx_delete(void *object);
_Noreturn void cxx_throw(const void *exception, size_t bytes, const void *type);
/* Completes the classes' type_info, if the C++ runtime was loaded after this library. */
void find_cxx(void);

void *clone_comm(void *comm, const void *table);

/* What the callbacks of a generalized request get as their state. Open MPI's header makes these too. */
struct generalized {
    void *state;
    int (*query)(void *state, void *status);
    int (*release)(void *state);
    int (*cancel)(void *state, _Bool is_complete);
};
int query_request(void *user, MPI_Status *status);
int release_request(void *user);
int cancel_request(void *user, int is_complete);

/* The callbacks of an attribute key, each of C or else of C++, and the user's state. */
struct key {
    void *c_copy, *c_delete, *copy, *delete, *state;
};
int create_Comm_key(struct key key, int *keyval);
int create_Datatype_key(struct key key, int *keyval);
int create_Win_key(struct key key, int *keyval);

/* The same for a data representation. */
struct representation {
    void *c_read, *c_write, *read, *write, *extent, *state;
};
void register_representation(const char *name, struct representation representation);

#endif
