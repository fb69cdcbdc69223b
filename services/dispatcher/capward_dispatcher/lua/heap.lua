-- A binary min-heap. The least rank is `ranks[1]`, and its item `items[1]`.

local heap = {}

function heap.new() return {size = 0, ranks = {}, items = {}} end

function heap.push(self, rank, item)
  local ranks, items, at = self.ranks, self.items, self.size + 1
  self.size = at
  while at > 1 do
    local parent = (at - at % 2) / 2
    if ranks[parent] <= rank then break end
    ranks[at], items[at], at = ranks[parent], items[parent], parent
  end
  ranks[at], items[at] = rank, item
end

function heap.pop(self)
  local ranks, items, size, at = self.ranks, self.items, self.size - 1, 1
  local rank, item = ranks[size + 1], items[size + 1]
  self.size = size
  while at * 2 <= size do
    local child = at * 2
    if child < size and ranks[child + 1] < ranks[child] then child = child + 1 end
    if ranks[child] >= rank then break end
    ranks[at], items[at], at = ranks[child], items[child], child
  end
  ranks[at], items[at] = rank, item
end

return heap
