"""Solves -lap(u) = -6 on the unit square with FEniCSx, and reads its mesh back from a parallel HDF5 file.

Quadratic elements hold the answer, u = 1 + x^2 + 2 y^2, exactly, so only rounding remains.
"""

import numpy as np
import ufl
from dolfinx import fem, io, mesh
from dolfinx.fem.petsc import LinearProblem
from mpi4py import MPI

world = MPI.COMM_WORLD
with io.XDMFFile(world, "square.xdmf", "w") as file:
    file.write_mesh(mesh.create_unit_square(world, 24, 24))
with io.XDMFFile(world, "square.xdmf", "r") as file:
    square = file.read_mesh()

space = fem.functionspace(square, ("Lagrange", 2))
exact = fem.Function(space)
exact.interpolate(lambda x: 1 + x[0] ** 2 + 2 * x[1] ** 2)
square.topology.create_connectivity(1, 2)
edge = fem.locate_dofs_topological(
    space, 1, mesh.exterior_facet_indices(square.topology)
)
u, v = ufl.TrialFunction(space), ufl.TestFunction(space)
stiffness = ufl.dot(ufl.grad(u), ufl.grad(v)) * ufl.dx
load = fem.Constant(square, -6.0) * v * ufl.dx

# MUMPS calls MPI from Fortran, and hypre from C.
solvers = {
    "mumps": {
        "ksp_type": "preonly",
        "pc_type": "lu",
        "pc_factor_mat_solver_type": "mumps",
    },
    "hypre": {"ksp_type": "cg", "pc_type": "hypre", "ksp_rtol": 1e-13},
}
errors = []
for name, options in solvers.items():
    problem = LinearProblem(
        stiffness,
        load,
        bcs=[fem.dirichletbc(exact, edge)],
        petsc_options=options,
        petsc_options_prefix=name,
    )
    errors.append(np.abs(problem.solve().x.array - exact.x.array).max())

error = world.allreduce(max(errors), MPI.MAX)
unknowns = world.allreduce(space.dofmap.index_map.size_local)
if world.rank == 0:
    library = MPI.Get_library_version().split()[0]
    print(f"{unknowns} unknowns on {world.size} ranks of {library}, error {error:.8f}")
