/* One file that all ranks write, and in which each reads what a rank of another host wrote. */

#include "selftest.h"

/* A piece is no whole number of pages, so ranks write to the same ones. Caches that do not cohere get that wrong. */
enum { PIECE = 1000, PIECES = 64, SHARE = PIECE * PIECES };

static void require(int code) {
    char cause[MPI_MAX_ERROR_STRING];
    int length;
    if (code == MPI_SUCCESS) return;
    MPI_Error_string(code, cause, &length);
    fail("%s", cause);
}

/* The standard's way to let each rank see what the others have written. */
static void publish(MPI_File file) {
    require(MPI_File_sync(file));
    MPI_Barrier(WORLD);
    require(MPI_File_sync(file));
}

static void view_pieces_of(MPI_File file, int owner) {
    MPI_Datatype pieces;
    MPI_Type_vector(PIECES, PIECE, PIECE * size, WORD, &pieces);
    MPI_Type_commit(&pieces);
    require(MPI_File_set_view(file, (MPI_Offset)owner * PIECE * sizeof(word), WORD, pieces, "native", MPI_INFO_NULL));
    MPI_Type_free(&pieces);
}

void check_files(const char *path) {
    int other = rank_after(hosts > 1 ? ranks_per_host : 1), mode = MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_EXCL;
    word *out = filled(SHARE, seed(rank, 0, 0)), *in = blank(SHARE);
    MPI_File file;
    step("making the file %s", path);
    require(MPI_File_open(WORLD, path, mode | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file));

    step("writing and reading interleaved pieces collectively");
    view_pieces_of(file, rank);
    double began = MPI_Wtime();
    require(MPI_File_write_at_all(file, 0, out, SHARE, WORD, MPI_STATUS_IGNORE));
    publish(file);
    figure("collective write and sync, 500 KiB a rank", 1e-6 * size * SHARE * sizeof(word) / (MPI_Wtime() - began), "MB/s");
    view_pieces_of(file, other);
    require(MPI_File_read_at_all(file, 0, in, SHARE, WORD, MPI_STATUS_IGNORE));
    expect(in, SHARE, seed(other, 0, 0), other);

    step("writing and reading neighbouring pieces independently");
    require(MPI_File_set_view(file, 0, WORD, WORD, "native", MPI_INFO_NULL));
    publish(file);
    fill(out, PIECE, seed(rank, 0, 1));
    require(MPI_File_write_at(file, (MPI_Offset)rank * PIECE, out, PIECE, WORD, MPI_STATUS_IGNORE));
    publish(file);
    require(MPI_File_read_at(file, (MPI_Offset)other * PIECE, in, PIECE, WORD, MPI_STATUS_IGNORE));
    expect(in, PIECE, seed(other, 0, 1), other);

    step("closing the file");
    require(MPI_File_close(&file));
    memory->release(out), memory->release(in);
}
