! What only mpi_f08 has: array sections with gaps, large counts, keywords, and no ierror.
#define BINDING 2008
#include "binding.h"

program sections
  use checks
  implicit none
  type :: particle
    double precision :: mass
    integer :: cell(3)
  end type
  interface
    subroutine c_completes(request, way) bind(C)
      integer :: request
      integer, value :: way
    end subroutine
    subroutine c_starts(request) bind(C)
      integer, value :: request
    end subroutine
  end interface
  integer :: i
  call start()
  CHECK(MPI_SUBARRAYS_SUPPORTED)
  call messages()
  call collectives()
  call datatypes_that_span_elements()
  call too_short()
  call completed_from_c()
  call finish()
contains
  subroutine messages()
    integer, asynchronous :: sent(6, 5), got(20)
    type(particle), asynchronous, target :: swarm(4)
    double precision, pointer :: masses(:)
    type(MPI_Request) :: requests(2)
    type(MPI_Status) :: status
    integer(MPI_COUNT_KIND) :: count
    class(*), allocatable :: anything
    sent = reshape([(100 * rank + i, i = 1, 30)], [6, 5])
    got = 0
    call MPI_Irecv(got(20:1:-2), 10, MPI_INTEGER, left, 0, MPI_COMM_WORLD, requests(1))
    call MPI_Isend(buf=sent(1:5:2, 2:), count=7, datatype=MPI_INTEGER, dest=right, tag=0, comm=MPI_COMM_WORLD, &
                   request=requests(2))
    call MPI_Waitall(count=2, array_of_requests=requests, array_of_statuses=MPI_STATUSES_IGNORE)
    CHECK(all(got(20:8:-2) == 100 * left + [7, 9, 11, 13, 15, 17, 19]) .and. sum(got) == sum(got(8::2)))

    swarm = [(particle(rank + i, 9), i = 1, 4)]
    masses => swarm%mass
    count = 3
    call MPI_Sendrecv_replace(masses, count, MPI_DOUBLE_PRECISION, right, 1, left, 1, MPI_COMM_WORLD, status)
    call MPI_Get_count(status, MPI_BYTE, count)
    CHECK(count == 24 .and. all(nint(swarm%mass) == [left + 1, left + 2, left + 3, rank + 4]))
    CHECK(all(swarm%cell(1) == 9))
    anything = MPI_COMM_WORLD
    CHECK(storage_size(anything) == 32)
  end subroutine

  subroutine collectives()
    integer, asynchronous :: table(3, ranks), values(5)
    type(MPI_Request) :: request
    logical :: is_done
    table = -1
    call MPI_Allgather(rank, 1, MPI_INTEGER, table(2, :), 1, MPI_INTEGER, MPI_COMM_WORLD)
    CHECK(all(table(2, :) == [(i, i = 0, ranks - 1)]) .and. all(table(1::2, :) == -1))
    values = [1, 2, 3, 4, 5]
    call MPI_Iallreduce(MPI_IN_PLACE, values(::2), 3, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, request)
    is_done = .false.
    do while (.not. is_done)
      call MPI_Test(request, is_done, MPI_STATUS_IGNORE)
    end do
    CHECK(all(values == [ranks, 2, 3 * ranks, 4, 5 * ranks]))
  end subroutine

  subroutine datatypes_that_span_elements()
    integer, asynchronous :: sent(8), got(12)
    type(MPI_Datatype) :: pair
    type(MPI_Request) :: requests(2)
    integer :: round
    call MPI_Type_contiguous(2, MPI_INTEGER, pair)
    call MPI_Type_commit(pair)
    call MPI_Recv_init(got(::3), 2, pair, left, 2, MPI_COMM_WORLD, requests(1))
    call MPI_Send_init(sent(::2), 2, pair, right, 2, MPI_COMM_WORLD, requests(2))
    do round = 1, 2
      sent = [(round * i, i = 1, 8)]
      got = 0
      call MPI_Startall(2, requests)
      call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE)
      CHECK(all(got(::3) == round * [1, 3, 5, 7]) .and. sum(got) == 16 * round)
    end do
    got = 0
    call MPI_Request_free(requests(1))
    call MPI_Request_free(requests(2))
    CHECK(all(got == 0))
  end subroutine

  subroutine too_short()
    integer :: values(6), code, class
    values = 0
    call MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN)
    call MPI_Send(values(::2), 4, MPI_INTEGER, MPI_PROC_NULL, 0, MPI_COMM_WORLD, code)
    call MPI_Error_class(code, class)
    CHECK(class == MPI_ERR_BUFFER)
  end subroutine

  subroutine completed_from_c()
    integer, asynchronous :: values(5), got(4)
    type(MPI_Datatype) :: pair
    type(MPI_Request) :: sum, sending, receiving
    integer :: way, code, class
    call MPI_Type_contiguous(2, MPI_INTEGER, pair)
    call MPI_Type_commit(pair)
    call MPI_Send_init(values(:3:2), 1, pair, right, 3, MPI_COMM_WORLD, sending)
    do way = 0, 8
      values = [way, 2, 3, 4, 5]
      got = 0
      call MPI_Iallreduce(MPI_IN_PLACE, values(::2), 3, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, sum)
      call c_completes(sum%MPI_VAL, way)
      CHECK(all(values == [way * ranks, 2, 3 * ranks, 4, 5 * ranks]))
      call MPI_Irecv(got(::2), 1, pair, left, 3, MPI_COMM_WORLD, receiving)
      if (way == 0) then
        ! Nothing could copy this one back.
        call MPI_Request_free(receiving, code)
        call MPI_Error_class(code, class)
        CHECK(class == MPI_ERR_REQUEST)
      end if
      call MPI_Barrier(MPI_COMM_WORLD)
      call c_starts(sending%MPI_VAL)
      call c_completes(receiving%MPI_VAL, way)
      CHECK(all(got == [way * ranks, 0, 3 * ranks, 0]))
      call MPI_Wait(sending, MPI_STATUS_IGNORE)
      call MPI_Wait(sum, MPI_STATUS_IGNORE)
      call MPI_Wait(receiving, MPI_STATUS_IGNORE)
    end do
    call MPI_Request_free(sending)
  end subroutine
end program
