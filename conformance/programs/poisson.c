/* Solves -u'' = 2 on (0, 1) with PETSc, with u = 0 at both ends. Central differences are exact for the
 * answer, u = x (1 - x), so only the solver's error remains. */
#include <petscksp.h>

enum { POINTS = 999 };

int main(int argc, char **argv) {
    const PetscReal step = 1.0 / (POINTS + 1);
    Mat matrix;
    Vec solution, load, exact;
    KSP solver;
    PetscInt first, end;
    PetscReal peak, error;

    PetscCall(PetscInitialize(&argc, &argv, NULL, NULL));
    PetscCall(MatCreateAIJ(PETSC_COMM_WORLD, PETSC_DECIDE, PETSC_DECIDE, POINTS, POINTS, 3, NULL, 2, NULL, &matrix));
    PetscCall(MatCreateVecs(matrix, &solution, &load));
    PetscCall(VecDuplicate(solution, &exact));
    PetscCall(MatGetOwnershipRange(matrix, &first, &end));
    /* By elements, so that ranks add to each other's rows. PETSc passes over negative indices. */
    for (PetscInt left = first == 0 ? -1 : first; left < end; left++) {
        PetscInt ends[] = {left, left + 1 < POINTS ? left + 1 : -1};
        PetscCall(MatSetValues(matrix, 2, ends, 2, ends, (PetscScalar[]){1, -1, -1, 1}, ADD_VALUES));
    }
    for (PetscInt point = first; point < end; point++) {
        PetscReal x = (point + 1) * step;
        PetscCall(VecSetValue(exact, point, x * (1 - x), INSERT_VALUES));
    }
    PetscCall(MatAssemblyBegin(matrix, MAT_FINAL_ASSEMBLY));
    PetscCall(MatAssemblyEnd(matrix, MAT_FINAL_ASSEMBLY));
    PetscCall(VecAssemblyBegin(exact));
    PetscCall(VecAssemblyEnd(exact));
    PetscCall(VecSet(load, 2 * step * step));

    PetscCall(KSPCreate(PETSC_COMM_WORLD, &solver));
    PetscCall(KSPSetOperators(solver, matrix, matrix));
    PetscCall(KSPSetType(solver, KSPCG));
    PetscCall(KSPSetTolerances(solver, 1e-12, PETSC_DEFAULT, PETSC_DEFAULT, PETSC_DEFAULT));
    PetscCall(KSPSetErrorIfNotConverged(solver, PETSC_TRUE));
    PetscCall(KSPSetFromOptions(solver));
    PetscCall(KSPSolve(solver, load, solution));

    PetscCall(VecMax(solution, NULL, &peak));
    PetscCall(VecAXPY(solution, -1, exact));
    PetscCall(VecNorm(solution, NORM_INFINITY, &error));
    PetscCall(PetscPrintf(PETSC_COMM_WORLD, "peak %.8f, largest error %.8f\n", (double)peak, (double)error));

    PetscCall(KSPDestroy(&solver));
    PetscCall(VecDestroy(&exact));
    PetscCall(VecDestroy(&load));
    PetscCall(VecDestroy(&solution));
    PetscCall(MatDestroy(&matrix));
    return PetscFinalize();
}
