! Lets one program be built with mpif.h, `use mpi` or `use mpi_f08`, as -DBINDING=77, 90 or 2008 says.
#if BINDING == 2008
#define USE_MPI use mpi_f08
#define HANDLE(name) type(name)
#define INT_OF(handle) handle%MPI_VAL
#define STATUS(name) type(MPI_Status) :: name
#define STATUSES(name, count) type(MPI_Status) :: name(count)
#define FIELD(status, field) status%field
#define FIELD_AT(statuses, at, field) statuses(at)%field
#else
#define USE_MPI use mpi_older
#define HANDLE(name) integer
#define INT_OF(handle) handle
#define STATUS(name) integer :: name(MPI_STATUS_SIZE)
#define STATUSES(name, count) integer :: name(MPI_STATUS_SIZE, count)
#define FIELD(status, field) status(field)
#define FIELD_AT(statuses, at, field) statuses(field, at)

module mpi_older
#if BINDING == 90
  use mpi
#else
  include 'mpif.h'
#endif
end module
#endif

#define CHECK(condition) call check(condition, __LINE__)

module checks
  USE_MPI
  implicit none
  integer :: rank, ranks, left, right, e
contains
  subroutine check(holds, line)
    logical, intent(in) :: holds
    integer, intent(in) :: line
    if (holds) return
    write (0, '(a, i0, a, i0)') 'rank ', rank, ': failed at line ', line
    error stop 1
  end subroutine

  ! A peer that built the program must not be what runs it.
  subroutine start()
    character(MPI_MAX_LIBRARY_VERSION_STRING) :: version
    integer :: length, provided
    call MPI_Init_thread(MPI_THREAD_FUNNELED, provided, e)
    CHECK(e == MPI_SUCCESS .and. provided == MPI_THREAD_FUNNELED)
    call MPI_Get_library_version(version, length, e)
    CHECK(version(1:7) == 'Hawser ' .and. length == len_trim(version))
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, e)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, e)
    left = modulo(rank - 1, ranks)
    right = modulo(rank + 1, ranks)
  end subroutine

  subroutine finish()
    call MPI_Finalize(e)
    if (rank == 0) print '(a)', 'passed'
  end subroutine
end module
