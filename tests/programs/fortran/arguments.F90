! Each kind of argument that Fortran passes differently from C. other_language.c has the C half.
#include "binding.h"

module callbacks
  use checks
  use, intrinsic :: iso_c_binding
  implicit none
  integer :: heard = 0
  integer(MPI_ADDRESS_KIND) :: deleted = 0
  integer(MPI_ADDRESS_KIND), parameter :: WIDE = 2_MPI_ADDRESS_KIND**40
contains
#if BINDING == 2008
  subroutine append_digits(input_address, inout_address, count, datatype)
    type(c_ptr), value :: input_address, inout_address
    integer, pointer :: input(:), inout(:)
    integer :: count
    type(MPI_Datatype) :: datatype
    call c_f_pointer(input_address, input, [count])
    call c_f_pointer(inout_address, inout, [count])
#else
  subroutine append_digits(input, inout, count, datatype)
    integer :: count, datatype, input(count), inout(count)
#endif
    CHECK(datatype == MPI_INTEGER)
    inout = 10 * input + inout
  end subroutine

  subroutine hear(comm, code)
    HANDLE(MPI_Comm) :: comm
    integer :: code
    CHECK(comm == MPI_COMM_SELF)
    call MPI_Error_class(code, heard, e)
  end subroutine

  subroutine add_extra_state(comm, key, extra_state, value, copy, keep, ierror)
    HANDLE(MPI_Comm) :: comm
    integer :: key, ierror
    integer(MPI_ADDRESS_KIND) :: extra_state, value, copy
    logical :: keep
    copy = value + extra_state
    keep = comm == MPI_COMM_WORLD
    ierror = MPI_SUCCESS
  end subroutine

  subroutine note_deletion(comm, key, value, extra_state, ierror)
    HANDLE(MPI_Comm) :: comm
    integer :: key, ierror
    integer(MPI_ADDRESS_KIND) :: value, extra_state
    deleted = value
    ierror = MPI_SUCCESS
  end subroutine
end module

program arguments
  use callbacks
  implicit none
  call start()
  call statuses_and_indices()
  call sentinels()
  call strings_and_logicals()
  call arrays_of_handles()
  call user_functions()
  call attributes()
  call memory()
  call finish()
contains
  subroutine statuses_and_indices()
    HANDLE(MPI_Request) :: requests(40)
    STATUS(status)
    STATUSES(statuses, 40)
    integer, volatile :: got(3)
    integer :: count, at, indices(40)
    requests = MPI_REQUEST_NULL
    call MPI_Irecv(got, 3, MPI_INTEGER, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, requests(37), e)
    call MPI_Send([rank, 8], 2, MPI_INTEGER, right, 5, MPI_COMM_WORLD, e)
    call MPI_Waitany(40, requests, at, status, e)
    call MPI_Get_count(status, MPI_INTEGER, count, e)
    CHECK(at == 37 .and. count == 2 .and. all(got(1:2) == [left, 8]) .and. requests(37) == MPI_REQUEST_NULL)
    CHECK(FIELD(status, MPI_SOURCE) == left .and. FIELD(status, MPI_TAG) == 5)
    call MPI_Waitany(40, requests, at, MPI_STATUS_IGNORE, e)
    CHECK(at == MPI_UNDEFINED)
    call MPI_Irecv(got, 1, MPI_INTEGER, 0, 6, MPI_COMM_SELF, requests(1), e)
    call MPI_Irecv(got(2), 1, MPI_INTEGER, 0, 7, MPI_COMM_SELF, requests(3), e)
    CHECK(requests(1) /= requests(3))
    call MPI_Ssend(1, 1, MPI_INTEGER, 0, 6, MPI_COMM_SELF, e)
    call MPI_Ssend(2, 1, MPI_INTEGER, 0, 7, MPI_COMM_SELF, e)
    call MPI_Waitsome(3, requests, count, indices, statuses, e)
    CHECK(count == 2 .and. all(indices(1:2) == [1, 3]) .and. FIELD_AT(statuses, 2, MPI_TAG) == 7)
  end subroutine

  subroutine sentinels()
    interface
      integer(c_int) function c_sees_ignore(status) bind(C)
        import
        type(*) :: status
      end function
    end interface
    HANDLE(MPI_Datatype) :: absolute
    HANDLE(MPI_Request) :: requests(2)
    integer, volatile :: sums(2), got
    integer(MPI_ADDRESS_KIND) :: address(1)
    sums = [1, rank]
    call MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, e)
    CHECK(all(sums == [ranks, ranks * (ranks - 1) / 2]))
    call MPI_Get_address(got, address(1), e)
    call MPI_Type_create_hindexed(1, [1], address, MPI_INTEGER, absolute, e)
    call MPI_Type_commit(absolute, e)
    call MPI_Irecv(MPI_BOTTOM, 1, absolute, left, 9, MPI_COMM_WORLD, requests(1), e)
    call MPI_Isend(rank, 1, MPI_INTEGER, right, 9, MPI_COMM_WORLD, requests(2), e)
    call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, e)
    CHECK(got == left .and. FIELD_AT(MPI_STATUSES_IGNORE, 1, MPI_TAG) == 0)
    call MPI_Type_free(absolute, e)
    CHECK(absolute == MPI_DATATYPE_NULL)
#if BINDING != 2008
    CHECK(c_sees_ignore(MPI_STATUS_IGNORE(1)) == 1)
#endif
  end subroutine

  subroutine strings_and_logicals()
    HANDLE(MPI_Info) :: info
    HANDLE(MPI_Comm) :: grid
    character(MPI_MAX_OBJECT_NAME) :: name
    character(8) :: value
    integer :: length, dims(2), coords(2)
    logical :: found, periods(2)
    call MPI_Info_create(info, e)
    call MPI_Info_set(info, '  key ', ' a value   ', e)
    value = 'xxxxxxxx'
    call MPI_Info_get(info, 'absent', 8, value, found, e)
    CHECK(.not. found .and. value == 'xxxxxxxx')
    call MPI_Info_get(info, 'key', 8, value, found, e)
    CHECK(found .and. value == 'a value ')
    call MPI_Info_get(info, 'key', 3, value, found, e)
    CHECK(value == 'a v')
#ifdef MPI_4
    length = 0
    call MPI_Info_get_string(info, 'key', length, value, found, e)
    CHECK(found .and. length == 7 .and. value == 'a v')
    call MPI_Info_get_string(info, 'key', length, value, found, e)
    CHECK(length == 7 .and. value == 'a value')
#endif
    call MPI_Info_free(info, e)
    call MPI_Cart_create(MPI_COMM_WORLD, 2, [ranks, 1], [.true., .false.], .false., grid, e)
    call MPI_Cart_get(grid, 2, dims, periods, coords, e)
    CHECK(all(periods .eqv. [.true., .false.]) .and. all(coords == [rank, 0]))
    call MPI_Comm_set_name(grid, ' the grid  ', e)
    call MPI_Comm_get_name(grid, name, length, e)
    CHECK(name == ' the grid' .and. length == 9)
    call MPI_Comm_free(grid, e)
  end subroutine

  subroutine arrays_of_handles()
    HANDLE(MPI_Datatype) :: pair, types(ranks), parts(3)
    integer :: i, got(ranks), ones(ranks), offsets(ranks), integers(3)
    integer(MPI_ADDRESS_KIND) :: addresses(2)
    types = MPI_INTEGER
    ones = 1
    offsets = [(4 * i, i = 0, ranks - 1)]
    got = [(100 * rank + i, i = 0, ranks - 1)]
    call MPI_Alltoallw(MPI_IN_PLACE, ones, offsets, types, got, ones, offsets, types, MPI_COMM_WORLD, e)
    CHECK(all(got == [(100 * i + rank, i = 0, ranks - 1)]))
    addresses = [0, 8]
    call MPI_Type_create_struct(2, [1, 1], addresses, [MPI_DOUBLE_PRECISION, MPI_LOGICAL], pair, e)
    parts = MPI_BYTE
    call MPI_Type_get_contents(pair, 3, 2, 3, integers, addresses, parts, e)
    CHECK(all(parts == [MPI_DOUBLE_PRECISION, MPI_LOGICAL, MPI_BYTE]))
    call MPI_Type_free(pair, e)
#if BINDING == 77
    call MPI_Type_struct(2, [1, 1], [-4, 12], [MPI_INTEGER, MPI_REAL], pair, e)
    integers = 77
    call MPI_Type_extent(pair, integers(1), e)
    CHECK(all(integers == [20, 77, 77]))
#endif
  end subroutine

  subroutine user_functions()
    HANDLE(MPI_Op) :: op
    HANDLE(MPI_Errhandler) :: handler
    integer :: digits(2), code
    call MPI_Op_create(append_digits, .false., op, e)
    digits = [3, 4]
    call MPI_Reduce_local([1, 2], digits, 2, MPI_INTEGER, op, e)
    CHECK(all(digits == [13, 24]))
    call MPI_Op_free(op, e)
    call MPI_Comm_create_errhandler(hear, handler, e)
    call MPI_Comm_set_errhandler(MPI_COMM_SELF, handler, e)
    call MPI_Send(digits, -1, MPI_INTEGER, 0, 0, MPI_COMM_SELF, code)
    CHECK(heard == MPI_ERR_COUNT .and. code == MPI_ERR_COUNT)
  end subroutine

  subroutine attributes()
    interface
      integer(c_intptr_t) function c_reads_attribute(comm, key) bind(C)
        import
        integer(c_int), value :: comm, key
      end function
      integer(c_intptr_t) function c_sets_attribute(comm, key) bind(C)
        import
        integer(c_int), value :: comm, key
      end function
    end interface
    HANDLE(MPI_Comm) :: copy
    integer :: own, duplicated, short(2)
    integer(MPI_ADDRESS_KIND) :: value, address
    logical :: found
    call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, value, found, e)
    CHECK(found .and. value == huge(1))
    call MPI_Comm_create_keyval(add_extra_state, note_deletion, own, WIDE, e)
    call MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, duplicated, WIDE, e)
    call MPI_Comm_set_attr(MPI_COMM_WORLD, own, WIDE + 1, e)
    call MPI_Comm_set_attr(MPI_COMM_WORLD, duplicated, -WIDE, e)
    call MPI_Comm_dup(MPI_COMM_WORLD, copy, e)
    call MPI_Comm_delete_attr(MPI_COMM_WORLD, duplicated, e)
    call MPI_Comm_get_attr(copy, own, value, found, e)
    CHECK(found .and. value == 2 * WIDE + 1)
    CHECK(c_reads_attribute(INT_OF(copy), duplicated) == -WIDE)
    address = c_sets_attribute(INT_OF(copy), duplicated)
    call MPI_Comm_get_attr(copy, duplicated, value, found, e)
    CHECK(value == address)
    call MPI_Comm_free(copy, e)
    CHECK(deleted == 2 * WIDE + 1)
#if BINDING == 77
    call MPI_Keyval_create(MPI_DUP_FN, MPI_NULL_DELETE_FN, own, 0, e)
    call MPI_Attr_put(MPI_COMM_SELF, own, -5, e)
    call MPI_Comm_dup(MPI_COMM_SELF, copy, e)
    short = 77
    call MPI_Attr_get(copy, own, short(1), found, e)
    call MPI_Comm_get_attr(copy, own, value, found, e)
    CHECK(all(short == [-5, 77]) .and. value == -5)
#endif
  end subroutine

  subroutine memory()
    type(c_ptr) :: address
    integer, pointer :: room(:)
    integer :: bytes, got
    double precision :: began
    began = MPI_Wtime()
#if BINDING == 90 && !defined(HAS_C_PTR)
    block
      integer(MPI_ADDRESS_KIND) :: number
      call MPI_Alloc_mem(4000_MPI_ADDRESS_KIND, MPI_INFO_NULL, number, e)
      address = transfer(number, address)
    end block
#else
    call MPI_Alloc_mem(4000_MPI_ADDRESS_KIND, MPI_INFO_NULL, address, e)
#endif
    call c_f_pointer(address, room, [1000])
    call MPI_Buffer_attach(room, 4000, e)
    call MPI_Bsend(rank, 1, MPI_INTEGER, right, 1, MPI_COMM_WORLD, e)
    call MPI_Recv(got, 1, MPI_INTEGER, left, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE, e)
#if BINDING == 2008
    address = c_null_ptr
    call MPI_Buffer_detach(address, bytes)
    CHECK(transfer(address, 0_c_intptr_t) == loc(room))
#else
    call MPI_Buffer_detach(got, bytes, e)
#endif
    CHECK(got == left .and. bytes == 4000)
    call MPI_F_sync_reg(room)
    call MPI_Free_mem(room, e)
#if BINDING != 77
    call MPI_Sizeof(began, bytes, e)
    call MPI_Sizeof([(1.0, 1.0)], got, e)
    CHECK(bytes == 8 .and. got == 8)
#endif
    CHECK(MPI_Wtime() >= began .and. MPI_Wtick() > 0)
  end subroutine
end program
